"""Runners: a batch in, logits out."""
