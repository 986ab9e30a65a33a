"""Finds the transformers class that generates with a text model.

Some image models have none for their text model alone. One is then made of that model and an output head.
"""

from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING, AutoModelForCausalLM, GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast

from warmchat.models.spec.families import model_spec, optional_spec


def causal_lm_class(config: Any) -> Any:
    """It has `from_config` and `from_pretrained`."""
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or not optional_spec(config):
        return AutoModelForCausalLM
    body_class: Any = MODEL_MAPPING[type(config)]
    # The family's base class knows how to fill its buffers, and which kinds of attention it supports.
    bases = _WithOutputHead, body_class.__base__, GenerationMixin
    return type(
        f"{body_class.__name__}WithHead", bases, {"config_class": type(config), "__module__": body_class.__module__}
    )


class _WithOutputHead(torch.nn.Module):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

    def __init__(self: Any, config: Any) -> None:
        super().__init__(config)
        body_class: Any = MODEL_MAPPING[type(config)]
        self.model = body_class(config)
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self._spec = model_spec(config)
        self.post_init()

    @classmethod
    def from_config(cls: Any, config: Any, *, trust_remote_code: bool = False, **options: Any) -> Any:
        return cls._from_config(config, **options)

    def forward(self, input_ids: Any = None, *, logits_to_keep: int | torch.Tensor = 0, **inputs: Any) -> Any:
        output = self.model(input_ids, **inputs)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(output.last_hidden_state[:, kept]) * self._spec.logit_scale
        if cap := self._spec.logit_softcap:
            logits = torch.tanh(logits / cap) * cap
        return CausalLMOutputWithPast(logits=logits, cache=output.cache)
