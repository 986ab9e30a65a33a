"""Turns messages into token ids: history rules, trimming, the chat template and the tokenizer."""
