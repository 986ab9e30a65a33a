"""GGUF files with experts or recurrent layers, whose tensors llama.cpp's converter splits, joins and reorders."""

from functools import reduce

import gguf
import numpy as np
import pytest
import torch

from tests.support.gguf_files import assert_same_logits, quantised_rows, write_gguf
from tests.support.gguf_hybrids import FAMILIES, joined, save_hybrid
from tests.support.loading import find
from tests.support.models import logits_of, open_runner
from warmchat.errors import StartupError
from warmchat.models.reference.forward import reference_logits
from warmchat.runners.probe import relative_errors

TOKENS = list(range(10, 110))
OLDER_LATENT_KEYS = {"attention.key_length_mla": None, "attention.value_length_mla": None}
OLDER_LATENT_KEYS |= {"attention.head_count_kv": 8, "attention.key_length": 96, "attention.value_length": 96}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_gives_its_originals_logits(tmp_path, family):
    model = save_hybrid(path := tmp_path / "files/tiny.gguf", family)
    expected, checkpoint = model(torch.tensor([TOKENS])).logits[0].detach().numpy(), find(path)
    exact = reference_logits(checkpoint.config, checkpoint.tensor, TOKENS, range(len(TOKENS)))
    assert relative_errors(exact, expected).max() < 1e-3
    runner = open_runner(path)
    assert runner.name == "fused"
    assert np.median(relative_errors(logits_of(runner, TOKENS), expected)) < 0.01


@pytest.mark.parametrize(
    ("family", "change", "cause"),
    [
        ("qwen3_5_text", {"blk.0.ssm_a": None}, "lacks the tensor blk.0.ssm_a"),
        ("qwen3_5_text", {"blk.0.ssm_beta.weight": np.ones((2, 256), np.float32)}, "ssm_beta.weight has the shape"),
        ("qwen3_moe", {"blk.1.ffn_up_exps.weight": np.ones((5, 64, 256), np.float32)}, "exps.weight has the shape"),
        ("deepseek_v3", {"blk.1.exp_probs_b.bias": None}, "does not route its experts as DeepSeek-V3 does"),
        ("deepseek_v3", {"blk.1.attn_k_b.weight": np.ones((8, 64, 128), np.float32)}, "k_b.weight has the shape"),
        ("qwen3_moe", {"blk.0.attn_qkv.weight": np.ones((512, 256), np.float32)}, "attn_qkv.weight has 512 rows"),
        ("muse_glimmer_text", {"blk.0.attn_k_norm.weight": np.full(32, 2, np.float32)}, "norms have weights"),
        ("gemma4_text", {"blk.0.altup.weight": np.ones(4, np.float32)}, "no place for its tensor 'blk.0.altup"),
    ],
)
def test_a_tensor_that_is_missing_or_does_not_fit_is_named(tmp_path, family, change, cause):
    save_hybrid(path := tmp_path / "files/tiny.gguf", family, lambda tensors: tensors | change)
    with pytest.raises(StartupError, match=cause):
        open_runner(path)


QKV = ("attn_qkv", "attn_q", "attn_k", "attn_v")
DELTA_NET_JOINS = [("attn_qkv_gate", "attn_qkv", "attn_gate"), ("ssm_beta_alpha", "ssm_beta", "ssm_alpha")]
STREAM_JOINS = [(f"hc_{block}_down_inject", f"hc_{block}_down", f"hc_{block}_inject") for block in ("attn", "ffn")]


@pytest.mark.parametrize(
    ("family", "joins"),
    [
        ("qwen3_5_text", DELTA_NET_JOINS),
        ("qwen4_moe_text", [*DELTA_NET_JOINS, *STREAM_JOINS, QKV]),
        *((family, [QKV]) for family in ("gpt_oss", "glm4_moe", "granitemoe", "nemotron_h", "gemma4_text")),
    ],
)
def test_projections_of_one_input_may_be_joined(tmp_path, family, joins):
    def join(tensors):
        if family == "gemma4_text":  # the published checkpoints keep projections that shared KV leaves unused
            tensors |= {f"blk.2.attn_{part}.weight": tensors[f"blk.0.attn_{part}.weight"] for part in "kv"}
        return reduce(lambda tensors, names: joined(tensors, *names), joins, tensors)

    save_hybrid(apart := tmp_path / "files/apart.gguf", family)
    save_hybrid(together := tmp_path / "files/joined.gguf", family, join)
    assert (logits_of(open_runner(together), TOKENS) == logits_of(open_runner(apart), TOKENS)).all()


@pytest.mark.parametrize(
    ("family", "own", "older", "newer", "keys"),
    [
        ("deepseek_v3", "self_attn.kv_b_proj", "attn_kv_b", ("attn_k_b", "attn_v_b"), OLDER_LATENT_KEYS),
        ("qwen3_next", "linear_attn.in_proj_qkvz", "ssm_in", ("attn_qkv", "attn_gate"), {}),
    ],
)
def test_an_older_file_keeps_transformers_own_projection(tmp_path, family, own, older, newer, keys):
    model = save_hybrid(path := tmp_path / "files/tiny.gguf", family)
    weights = {name.split(".")[2]: values.numpy() for name, values in model.state_dict().items() if own in name}
    replaced = {f"blk.{layer}.{part}.weight": None for layer in weights for part in newer}
    replaced |= {f"blk.{layer}.{older}.weight": values for layer, values in weights.items()}
    save_hybrid(path, family, lambda tensors: tensors | replaced, metadata=keys)
    assert_same_logits(path, model)


def test_latent_attention_may_have_whole_queries(tmp_path):
    model = save_hybrid(path := tmp_path / "files/tiny.gguf", "deepseek_v3", config={"q_lora_rank": None})
    assert_same_logits(path, model)


def test_deepseek_v3_has_the_groups_that_older_files_leave_out(tmp_path):
    sizes = {"num_hidden_layers": 61, "first_k_dense_replace": 60, "hidden_size": 8, "intermediate_size": 8}
    sizes |= {"n_routed_experts": 256, "num_attention_heads": 1, "num_key_value_heads": 1}
    metadata = {"expert_group_count": None, "expert_group_used_count": None}
    save_hybrid(path := tmp_path / "files/tiny.gguf", "deepseek_v3", config=sizes, metadata=metadata)
    assert (find(path).config.n_group, find(path).config.topk_group) == (8, 4)


@pytest.mark.parametrize("family", ["glm4_moe", "glm4_moe_lite"])
def test_a_prediction_layer_is_skipped(tmp_path, family):
    def with_layer(tensors):
        last = {name.replace("blk.1.", "blk.2."): values for name, values in tensors.items() if "blk.1." in name}
        return tensors | last | {"blk.2.nextn.eh_proj.weight": np.ones((256, 512), np.float32)}

    metadata = {"block_count": 3, "nextn_predict_layers": 1}
    assert_same_logits(path := tmp_path / "files/tiny.gguf", save_hybrid(path, family, with_layer, metadata=metadata))


def test_the_ngram_tables_size_is_known_and_its_hash_cannot_leave_it(tmp_path):
    save_hybrid(small := tmp_path / "files/small.gguf", "qwen4_moe_text")
    save_hybrid(large := tmp_path / "files/large.gguf", "qwen4_moe_text", config={"ngram_vocab_size_base": 5000})
    table = "model.layers.2.ple.ple_embedding.ngram_embedding.weight"
    assert len({each.stored_bytes - each.reader.table_bytes(table) for each in map(find, (small, large))}) == 1
    save_hybrid(small, "qwen4_moe_text", metadata={"ple.head_offsets": np.array([0, 503, 1012, 9000])})
    with pytest.raises(StartupError, match="lie outside its per_layer_token_embd"):
        find(small)


def test_the_text_config_has_what_images_need(tmp_path):
    save_hybrid(qwen := tmp_path / "qwen/tiny.gguf", "qwen3_vl_text")
    assert find(qwen).config.rope_parameters["mrope_section"] == [6, 5, 5]
    model = save_hybrid(gemma := tmp_path / "gemma/tiny.gguf", "gemma4_unified_text")
    write_gguf(tmp_path / "gemma/mmproj-F16.gguf", "clip", {"vision.projector_type": "gemma4uv"}, {})
    config = find(gemma).config
    assert (config.model_type, config.use_bidirectional_attention) == ("gemma4_unified_text", "vision")
    assert_same_logits(gemma, model)


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("qwen3_5_text", {"ssm_out": "Q4_K", "attn_qkv": "Q6_K", "attn_gate": "Q4_0", "attn_q": "Q5_K"}),
        ("qwen3_moe", {"ffn_gate_exps": "Q4_K", "ffn_up_exps": "Q4_K", "ffn_down_exps": "Q8_0"}),
        ("qwen3_moe", {"ffn_gate_exps": "Q4_K", "ffn_up_exps": "Q6_K"}),
        *(("qwen3_moe", {"ffn_gate_exps": kind, "ffn_up_exps": kind}) for kind in ("IQ2_XXS", "Q2_K")),
        ("gpt_oss", dict.fromkeys(("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"), "MXFP4")),
        ("glm4_moe_lite", {"attn_k_b": "Q5_0", "attn_v_b": "Q8_0", "attn_kv_a_mqa": "Q4_K"}),
        ("qwen4_moe_text", {"per_layer_token_embd": "Q5_0", "q_proj": "Q4_K", "k_proj": "Q4_K", "hc_ffn_up": "Q5_0"}),
    ],
)
def test_quantised_tensors_are_reordered_as_floats_are(tmp_path, family, kinds):
    def quantise(tensors, as_floats):
        for seed, (name, values) in enumerate(tensors.items()):
            if name.endswith(".weight") and (kind := kinds.get(name.split(".")[-2])):
                rows = quantised_rows(kind, (values.size // values.shape[-1], values.shape[-1]), seed)
                rows = rows.reshape(*values.shape[:-1], -1)
                tensors[name] = gguf.dequantize(rows, gguf.GGMLQuantizationType[kind]) if as_floats else (rows, kind)
        return tensors

    save_hybrid(floats := tmp_path / "files/floats.gguf", family, lambda tensors: quantise(tensors, True))
    save_hybrid(quantised := tmp_path / "files/quantised.gguf", family, lambda tensors: quantise(tensors, False))
    expected, runner = logits_of(open_runner(floats, "float32"), TOKENS), open_runner(quantised)
    assert runner.name == "fused"
    assert np.median(relative_errors(logits_of(runner, TOKENS), expected)) < 0.1
