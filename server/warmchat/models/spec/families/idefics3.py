"""Idefics3 and SmolVLM: a vision tower turns an image into input embeddings for a text model of another family."""

from warmchat.models.spec.quirks import Quirks

QUIRKS = dict.fromkeys(("idefics3", "smolvlm"), Quirks(wraps_text_model=True))
