"""The preview of Qwen4, whose layers are those of Qwen4 with experts."""

from warmchat.models.spec.families import qwen4_moe_text, qwen4_text
from warmchat.models.spec.quirks import Quirks

QUIRKS = {"qwen4_exp": Quirks(wraps_text_model=True), "qwen4_exp_text": qwen4_text.TEXT_QUIRKS}

describe = qwen4_moe_text.describe
