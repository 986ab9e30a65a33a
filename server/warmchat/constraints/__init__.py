"""Limits what the model may write: logits processors, grammars and schema validation."""
