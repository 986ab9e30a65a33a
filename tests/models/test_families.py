"""What `tests/runners` cannot show of the families, as it compares each of them with transformers."""

import pytest
from transformers import CONFIG_MAPPING

from tests.support.models import FAMILIES, HYBRIDS, MIXTURES, YARN, tiny_config
from warmchat.errors import Unsuitable
from warmchat.models.spec.families import _families, family_names, model_spec


def test_every_family_has_a_tiny_model_in_the_tests():
    assert set(family_names()) == {name.split()[0] for name in FAMILIES | MIXTURES | HYBRIDS}


def test_quirks_are_listed_once_and_under_a_model_type_that_transformers_knows():
    listed = [model_type for family in _families().values() for model_type in getattr(family, "QUIRKS", {})]
    assert listed and sorted(listed) == sorted(set(listed) & set(CONFIG_MAPPING.keys()))


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("granitemoehybrid with Mamba", {"time_step_limit": [0.0, 0.1]}, "no limit on its time step"),
        ("qwen3_5_text", {"hidden_act": "gelu_pytorch_tanh"}, "no gated delta net with the gelu"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "causal attention only"),
        ("ministral3", {"rope_parameters": YARN}, "lacks a field .*llama_4_scaling_beta"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "no dynamic RoPE"),
    ],
)
def test_a_config_that_a_spec_cannot_describe_is_refused_with_the_reason(family, changes, reason):
    with pytest.raises(Unsuitable, match=reason):
        model_spec(tiny_config(family, **changes))
