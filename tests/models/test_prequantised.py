"""GPTQ, AWQ and compressed-tensors checkpoints, against the float weights that they stand for."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support.loading import assert_same_scores, check_memory, edit_json
from tests.support.models import logits_of, open_runner, save_tiny_model
from tests.support.prequantised import Quantiser, quantise_checkpoint, save_tensors, save_tiny_quantised
from tests.support.seq2seq import save_tiny_seq2seq
from tests.support.wrapped import as_published, save_wrapped_model
from warmchat.errors import StartupError
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.quantise.quantised import QuantisedMatrix
from warmchat.runners.probe import relative_errors

UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"
AWQ, COMPRESSED = {"method": "awq", "sym": False}, {"method": "compressed-tensors"}
SCHEMES = {
    "gptq": {},
    "gptq, act-order with a short last group": {"desc_act": True, "group_size": 128},
    "gptq, asymmetric": {"sym": False, "group_size": 16},
    "gptq, second format": {"sym": False, "desc_act": True, "checkpoint_format": "gptq_v2"},
    "gptq, per channel": {"sym": False, "group_size": -1},
    "gptq, 8 bits": {"bits": 8, "group_size": 64},
    "gptq, 2 bits": {"bits": 2},
    "gptq, 2 bits asymmetric": {"bits": 2, "sym": False, "desc_act": True},
    "gptq, 3 bits": {"bits": 3, "desc_act": True, "group_size": 128},
    "gptq, 3 bits asymmetric": {"bits": 3, "sym": False},
    "awq": AWQ,
    "awq, a module left out": AWQ | {"group_size": 64, "ignore": (UP,)},
    "compressed": COMPRESSED | {"scale_type": torch.bfloat16, "ignore": (DOWN,)},
    "compressed, asymmetric act-order": COMPRESSED | {"sym": False, "desc_act": True},
    "compressed, 8 bits per channel": COMPRESSED | {"bits": 8, "group_size": -1},
}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_tensors(folder, tensors)


@pytest.mark.parametrize("desc_act", [False, True])
def test_experts_keep_their_integers_unless_each_has_an_order_of_its_own(tmp_path, desc_act):
    save_tiny_model(tmp_path, "qwen3_moe")
    quantiser, weights = Quantiser(desc_act=desc_act), {}

    def quantise(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            rounded = quantiser.round(tensors.pop(name))
            tensors |= {name.replace("weight", part): each for part, each in quantiser.tensors(rounded).items()}
            weights[name] = rounded.weights

    edit_tensors(tmp_path, quantise)
    edit_json(tmp_path / "config.json", quantization_config=quantiser.settings)
    stored = Checkpoint("tiny", tmp_path).stored("model.layers.1.mlp.experts.gate_up_proj")
    names = [f"model.layers.1.mlp.experts.{index}.{part}_proj.weight" for index in range(6) for part in ("gate", "up")]
    assert_equal(
        stored.flatten(0, 1) if desc_act else stored.dequantise(), torch.cat([weights[name] for name in names])
    )
    assert open_runner(tmp_path).name == "fused"


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_each_matrix_keeps_its_integers_and_stands_for_the_same_weights(tmp_path, scheme):
    model, checkpoint = save_tiny_quantised(tmp_path, "qwen2", **scheme), Checkpoint("tiny", tmp_path)
    quantiser = Quantiser(**scheme)
    assert checkpoint.quantisation == f"{quantiser.method}-int{quantiser.bits}"
    assert set(checkpoint.tensor_files) == set(model.state_dict())
    for name, weights in model.state_dict().items():
        assert_equal(checkpoint.tensor(name), weights)
        stored = checkpoint.stored(name)
        if name.endswith("_proj.weight") and name.removesuffix(".weight") not in quantiser.ignore:
            assert (stored.format.bits, stored.format.has_offsets) == (quantiser.bits, not quantiser.sym)
            assert (stored.input_order is not None) <= quantiser.desc_act
            stored = stored.dequantise()
        assert_equal(stored.float(), weights)


@pytest.mark.parametrize("scheme", ["gptq, second format", "gptq, 3 bits", "awq", "compressed"])
def test_a_float_precision_runs_the_dequantised_weights(tmp_path, scheme):
    model, runner = save_tiny_quantised(tmp_path, "qwen2", **SCHEMES[scheme]), open_runner(tmp_path, "float32", 1)
    assert runner.name == "packed"
    assert_same_scores(runner, model)


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_by_default_it_runs_on_the_fused_runner(tmp_path, scheme):
    model, runner, tokens = save_tiny_quantised(tmp_path, "qwen2", **scheme), open_runner(tmp_path), list(range(10, 60))
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0].numpy()
    assert (runner.name, runner.precision) == ("fused", Checkpoint("tiny", tmp_path).quantisation)
    assert relative_errors(logits_of(runner, tokens), expected).mean() < 0.05


@pytest.mark.parametrize("tied", [True, False])
def test_a_text_model_that_is_wrapped_in_an_image_model_loads(tmp_path, tied):
    model = save_wrapped_model(tmp_path, "gemma3", tied, as_published)
    quantise_checkpoint(tmp_path, model.model.language_model.layers, "language_model.model.layers", **AWQ)
    if not tied:  # the outer config may tie a head that is stored, here as a quantised matrix
        quantise_checkpoint(tmp_path, model.lm_head, "language_model.lm_head", **AWQ)
        edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert isinstance(Checkpoint("tiny", tmp_path).stored(f"{UP}.weight"), QuantisedMatrix)
    assert_same_scores(open_runner(tmp_path, "float32", 1), model)


def test_a_family_with_transposed_layers_loads(tmp_path):
    model = save_tiny_model(tmp_path, "gpt2")
    quantise_checkpoint(tmp_path, model.transformer.h, "transformer.h", desc_act=True)
    assert_same_scores(open_runner(tmp_path, "float32", threads=1), model)


def test_an_encoder_decoder_model_loads(tmp_path):
    model, _ = save_tiny_seq2seq(tmp_path, "bart")
    quantise_checkpoint(tmp_path, model.model.decoder.layers, "model.decoder.layers", group_size=16, **COMPRESSED)
    loaded = open_runner(tmp_path, threads=1)._model
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_modules_may_differ_in_bits_and_group_size(tmp_path):
    model = save_tiny_model(tmp_path, "llama")
    quantise_checkpoint(tmp_path, model.model.layers[0], "model.layers.0", bits=8, group_size=64)
    quantise_checkpoint(tmp_path, model.model.layers[1], "model.layers.1")
    dynamic = {r"+:.*\.0\..*": {"bits": 8, "group_size": 64}}
    edit_json(tmp_path / "config.json", quantization_config=Quantiser().settings | {"dynamic": dynamic})
    checkpoint = Checkpoint("tiny", tmp_path)
    for index, expected in enumerate([(8, 64), (4, 32)]):
        stored = checkpoint.stored(f"model.layers.{index}.mlp.up_proj.weight")
        assert (stored.format.bits, stored.format.group) == expected
        assert_equal(stored.dequantise(), model.model.layers[index].mlp.up_proj.weight)


def test_stored_zero_points_count_even_if_the_config_says_symmetric(tmp_path):
    model = save_tiny_quantised(tmp_path, sym=False)
    edit_json(tmp_path / "config.json", quantization_config=Quantiser(sym=True).settings)
    assert_equal(Checkpoint("tiny", tmp_path).stored(f"{UP}.weight").dequantise(), model.get_submodule(UP).weight)


def test_a_matrix_that_no_format_holds_is_given_as_floats(tmp_path):
    model = save_tiny_quantised(tmp_path, bits=8, sym=False)
    assert_equal(Checkpoint("tiny", tmp_path).stored(f"{UP}.weight"), model.get_submodule(UP).weight)


def test_the_parts_of_a_matrix_may_be_in_different_shards(tmp_path):
    model = save_tiny_quantised(tmp_path, desc_act=True)
    tensors = load_file(tmp_path / "model.safetensors")
    shards = {name: "a.safetensors" if name.endswith("qweight") else "b.safetensors" for name in tensors}
    for shard in set(shards.values()):
        save_tensors(tmp_path, {name: tensors[name] for name in tensors if shards[name] == shard}, shard)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_equal(Checkpoint("tiny", tmp_path).tensor(f"{UP}.weight"), model.get_submodule(UP).weight)


@pytest.mark.parametrize("scheme", ["gptq", "awq, a module left out", "compressed", "compressed, 8 bits per channel"])
def test_the_label_and_size_are_known_before_a_download(tmp_path, scheme):
    save_tiny_quantised(tmp_path, **SCHEMES[scheme])
    tensors = load_file(tmp_path / "model.safetensors").values()
    size = sum(tensor.nbytes // 2 if tensor.dtype == torch.float32 else tensor.nbytes for tensor in tensors)
    (tmp_path / "model.safetensors").unlink()
    checkpoint = Checkpoint("tiny", tmp_path)
    assert checkpoint.quantisation.startswith(Quantiser(**SCHEMES[scheme]).method)
    assert checkpoint.stored_bytes == pytest.approx(size, rel=0.04)


def compressed(weights=(), **group):
    settings = Quantiser(**COMPRESSED).settings
    settings["config_groups"]["group_0"] |= group
    settings["config_groups"]["group_0"]["weights"].update(weights)
    return settings


UNSUPPORTED = {
    "quark": {"quant_method": "quark"},
    "bitsandbytes": {"quant_method": "bitsandbytes", "load_in_4bit": True},
    "an unnamed method": {"load_in_8bit": True},
    "awq in the gemv format": Quantiser(**AWQ).settings | {"version": "GEMV"},
    "awq at 3 bits": Quantiser(bits=3, **AWQ).settings,
    "awq in groups of 0": Quantiser(group_size=0, **AWQ).settings,
    "gptq in the marlin format": Quantiser(checkpoint_format="marlin").settings,
    "gptq at 5 bits": Quantiser().settings | {"dynamic": {".*mlp.*": {"bits": 5}}},
    "gptq at 3 bits in the gptq_p format": Quantiser(bits=3, checkpoint_format="gptq_p").settings,
    "gptq packed in int16": Quantiser(bits=3, pack_dtype="int16").settings,
    "gptq packed in int64": Quantiser(pack_dtype="int64").settings,
    "gptq after a rotation": Quantiser().settings | {"rotation": "hadamard"},
    "gptq in groups of 8": Quantiser(group_size=8).settings,
    "compressed-tensors in the float-quantized format": compressed() | {"format": "float-quantized"},
    "compressed-tensors with quantised activations": compressed(input_activations={"num_bits": 8}),
    "compressed-tensors with the block strategy": compressed({"strategy": "block"}),
    "compressed-tensors with transforms": compressed() | {"transform_config": {"config_groups": {"u": {}}}},
    "compressed-tensors in a sparse format": compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}},
    "settings that cannot be read": {"quant_method": "compressed-tensors"},
}


@pytest.mark.parametrize("reason", UNSUPPORTED)
def test_another_scheme_is_refused_by_name_before_a_download(tmp_path, reason):
    save_tiny_model(tmp_path, "llama")
    (tmp_path / "model.safetensors").unlink()
    edit_json(tmp_path / "config.json", quantization_config=UNSUPPORTED[reason])
    with pytest.raises(StartupError, match=f"^tiny is quantised with {reason}.*$"):
        check_memory([Checkpoint("tiny", tmp_path)], "cpu", "auto")


@pytest.mark.parametrize(
    ("scheme", "part", "damage", "message"),
    [
        ({}, "qzeros", None, "up_proj .* as gptq-int4: it has no qzeros"),
        ({}, "qweight", None, "up_proj.* belongs to no quantised matrix"),
        ({}, "qweight", lambda words: words[:-1], r"expected g_idx of shape \[120\], got \[128\]"),
        ({}, "qweight", torch.Tensor.float, "expected qweight in torch.int32, got torch.float32"),
        ({}, "qzeros", lambda words: words[:, :-1], "23 words, which is not 192 codes of 4 bits"),
        ({}, "g_idx", lambda groups: groups + 1, "expected g_idx from 0 to 3, got 1 to 4"),
        ({}, "scales", lambda scales: scales / 0, "expected finite floats in scales"),
        (AWQ, "qweight", lambda words: words[:64], "4 scales for 64 inputs in groups of 32"),
        (COMPRESSED, "weight_scale", lambda scales: scales.T, r"expected weight_scale of shape \[192, any\]"),
        (COMPRESSED | {"sym": False}, "weight_zero_point", None, "it has no weight_zero_point"),
    ],
)
def test_a_damaged_matrix_is_a_start_up_error_that_names_it(tmp_path, scheme, part, damage, message):
    def change(tensors):
        tensor = tensors.pop(f"{UP}.{part}")
        if damage:
            tensors[f"{UP}.{part}"] = damage(tensor).contiguous()

    save_tiny_quantised(tmp_path, **scheme)
    edit_tensors(tmp_path, change)
    with pytest.raises(StartupError, match=message):
        open_runner(tmp_path, "float32", 1)


def test_awq_that_scales_an_activation_function_is_refused(tmp_path):
    save_tiny_quantised(tmp_path, **AWQ)
    edit_tensors(tmp_path, lambda tensors: tensors.update({"model.layers.0.mlp.act.scales": torch.ones(192)}))
    with pytest.raises(StartupError, match=r"mlp\.act\.scales .* scales its activations"):
        open_runner(tmp_path, "float32", 1)
