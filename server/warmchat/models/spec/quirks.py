"""What the loaders must know of a model family, apart from its layers."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Quirks:
    """A family's file lists these in `QUIRKS`, for each `model_type` that has any."""

    wraps_text_model: bool = False  # an image model, whose `text_config` describes the model that a runner runs
    stored_prefix: str | None = None  # the files' tensor names may start with this in place of "model."
    stored_names: tuple[tuple[str, str], ...] = ()  # parts of the files' tensor names, each with transformers' own
    has_mxfp4_experts: bool = False  # its experts may be stored in MXFP4, in gpt-oss's layout
    allows_partial_rope: bool = False  # a GGUF of it may rotate only part of each head
    has_wrong_split_pattern: bool = False  # its tokenizer.json needs transformers' `fix_mistral_regex`
    overflows_float16: bool = False  # its activations do, so float16 is never the default precision
    embeds_with_encoder: bool = False  # an encoder-decoder, of which an embedding model holds only the encoder
    has_bert_layers: bool = False  # as an embedding model, it can run on the fused kernels
    draft_head: Literal["mtp", "assistant"] | None = None  # the kind that its text model may come with
