"""T5, mT5 and UMT5: encoder-decoders, which have no `ModelSpec` and run on transformers' model code."""

from warmchat.models.spec.quirks import Quirks

QUIRKS = dict.fromkeys(("t5", "mt5", "umt5"), Quirks(embeds_with_encoder=True))
