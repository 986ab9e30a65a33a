"""BERT and its close relatives: encoders, which have no `ModelSpec` and serve only as embedding models."""

from warmchat.models.spec.quirks import Quirks

QUIRKS = dict.fromkeys(("bert", "distilbert", "roberta", "xlm-roberta", "camembert"), Quirks(has_bert_layers=True))
