"""The start-up check sees faults that only a long sequence would show, with windows and RoPE of real sizes."""

import importlib
from dataclasses import replace

import pytest
from transformers import AutoConfig

from tests.support.models import LLAMA3_ROPE, LONG_ROPE, YARN, open_runner, save_tiny_model
from warmchat.errors import StartupError, Unsuitable
from warmchat.models.reference.miniature import Miniature
from warmchat.models.spec.model import QueryGrowth
from warmchat.runners.cpu.packed_weights import load_packed
from warmchat.runners.cpu.quantising import Weights
from warmchat.runners.cpu.runner import FusedRunner
from warmchat.runners.hf import paged_attention
from warmchat.runners.miniature_probe import miniature_logits, probe_miniature

FAR = {"max_position_embeddings": 131072}
WIDE_WINDOW = FAR | {"sliding_window": 4096}
LLAMA_3 = FAR | {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 5e5, "original_max_position_embeddings": 8192}}
AT_4096 = {"original_max_position_embeddings": 4096}
PHI_3_5 = FAR | AT_4096 | {"rope_parameters": LONG_ROPE | AT_4096}
MINISTRAL_ROPE = {"factor": 8.0, "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}


def in_attention(change):
    """Applies `change` to the attention of the first layer."""

    def broken(spec):
        first, *others = spec.layers
        return replace(spec, layers=(replace(first, mixer=change(first.mixer)), *others))

    return broken


def in_rope(change):
    return in_attention(lambda attention: replace(attention, rope=change(attention.rope)))


def without_scaling(rope):
    plain = tuple(5e5 ** (-index / len(rope.frequencies)) for index in range(len(rope.frequencies)))
    return replace(rope, frequencies=plain)


FAULTS = {
    "no window": ("gemma2", WIDE_WINDOW, in_attention(lambda each: replace(each, window=None))),
    "a window one too long": ("mistral", WIDE_WINDOW, in_attention(lambda each: replace(each, window=each.window + 1))),
    "layer types swapped": ("olmo3", WIDE_WINDOW, lambda spec: replace(spec, layers=spec.layers[::-1])),
    "Llama 3's scaling left out": ("llama", LLAMA_3, in_rope(without_scaling)),
    "no long table": (
        "phi3 with LongRoPE",
        PHI_3_5,
        in_rope(lambda rope: replace(rope, long_frequencies=rope.frequencies)),
    ),
    "a late switch to the long table": (
        "phi3 with LongRoPE",
        PHI_3_5,
        lambda spec: replace(spec, long_rope_after=4097),
    ),
    "no query growth": (
        "ministral3",
        FAR | {"rope_parameters": YARN | MINISTRAL_ROPE},
        lambda spec: replace(spec, query_growth=QueryGrowth()),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_description_keeps_a_model_off_the_fused_runner(tmp_path, monkeypatch, fault):
    family, changes, break_spec = FAULTS[fault]
    save_tiny_model(tmp_path, family, **changes)
    assert open_runner(tmp_path).name == "fused"
    module = importlib.import_module(f"warmchat.models.spec.families.{family.split()[0]}")
    describe = module.describe
    monkeypatch.setattr(module, "describe", lambda config: break_spec(describe(config)))
    with pytest.raises(StartupError, match="past a window or at far positions"):
        open_runner(tmp_path, "int8")


@pytest.mark.parametrize(("model_type", "layers"), [("gemma3_text", 62), ("olmo3", 64), ("qwen2", 80)])
def test_the_deepest_real_models_raise_no_false_alarm(tmp_path, model_type, layers):
    miniature = Miniature(AutoConfig.for_model(model_type, num_hidden_layers=layers, head_dim=128, **FAR))
    expected = miniature_logits(miniature)
    packed = load_packed(
        Weights(miniature, miniature.spec, "stored"), "deep", lambda _: expected, tmp_path, lambda *_: None
    )
    probe_miniature(FusedRunner(packed, "float32", threads=1), miniature.spec, expected)
    with pytest.raises(Unsuitable):
        probe_miniature(FusedRunner(packed, "float32", threads=1), miniature.spec, expected[::-1])


def test_an_ignored_window_keeps_a_model_off_the_packed_runner(tmp_path, monkeypatch, caplog):
    save_tiny_model(tmp_path, "mistral", **WIDE_WINDOW)
    params = paged_attention.AttentionParams
    monkeypatch.setattr(paged_attention, "AttentionParams", lambda scale, _window, *rest: params(scale, None, *rest))
    assert open_runner(tmp_path, "float32").name == "stock"
    assert "past a window" in caplog.text
