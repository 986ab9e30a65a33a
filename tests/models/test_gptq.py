"""The variants that only GPTQ has. `test_prequantised.py` covers what it shares with AWQ and compressed-tensors."""

import pytest
import torch

from tests.support.loading import assert_same_scores, edit_json
from tests.support.models import logits_of, open_runner, save_tiny_model
from tests.support.prequantised import Quantiser, quantise_checkpoint, save_tiny_quantised
from tests.support.wrapped import as_published, save_wrapped_model
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.weights.prequantised.layouts import unpack_matrix
from warmchat.models.weights.prequantised.scheme import read_scheme
from warmchat.runners.probe import relative_errors

# What gptqmodel 7.6 packs these 32 values into, by bits: as codes, and as zero points in the first format.
VALUES = torch.tensor([3, 0, 0, 7, 1, 6, 2, 5, 4, 0, 7, 3, 6, 1, 5, 2, 7, 7, 0, 4, 2, 6, 1, 3, 5, 0, 4, 6, 3, 2, 1, 0])
GPTQMODEL_WORDS = {
    2: ([0x96F069C3, 0x1B81DA0F], [0x419B146E, 0xC62C84BA]),
    3: ([0xC4AB1E03, 0x283F54E7, 0x053D0567], [0xBB868DFA, 0x97F63055, 0xE0AAFC42]),
    4: ([0x52617003, 0x25163704, 0x31624077, 0x01236405], [0x41505EF2, 0x140525F3, 0x20512F66, 0xF01252F4]),
}


@pytest.mark.parametrize("bits", GPTQMODEL_WORDS)
def test_words_that_gptqmodel_packed_give_their_values(bits):
    codes, zeros = (torch.tensor(words).int() for words in GPTQMODEL_WORDS[bits])
    parts = {"qweight": codes[:, None].expand(-1, 32), "qzeros": zeros[None], "scales": torch.ones(1, 32)}
    matrix = unpack_matrix(read_scheme({"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": False}), parts)
    values = VALUES % 2**bits
    assert torch.equal(matrix.dequantise(), values[None] - values[:, None])


@pytest.mark.parametrize("checkpoint_format", ["gptq", "gptq_v2", "gptq_p"])
@pytest.mark.parametrize("pack_dtype", ["int8", "int16", "int32"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_each_word_size_and_format_is_read_even_if_the_last_word_is_padded(bits, pack_dtype, checkpoint_format):
    torch.manual_seed(0)
    quantiser = Quantiser(bits=bits, sym=False, checkpoint_format=checkpoint_format, pack_dtype=pack_dtype)
    rounded = quantiser.round(torch.randn(37, 77))
    matrix = unpack_matrix(read_scheme(quantiser.settings), quantiser.tensors(rounded))
    assert torch.equal(matrix.dequantise(), rounded.weights)


def test_layers_of_2_3_and_8_bits_and_a_quantised_head_run_on_the_fused_runner(tmp_path):
    model, tokens = save_tiny_model(tmp_path, "qwen2", vocab_size=352), list(range(10, 60))
    quantise_checkpoint(tmp_path, model.model.layers[0], "model.layers.0", bits=2)
    quantise_checkpoint(tmp_path, model.model.layers[1], "model.layers.1", bits=3, group_size=64, sym=False)
    quantise_checkpoint(tmp_path, model.lm_head, "lm_head", bits=8)
    dynamic = {r"+:.*\.1\..*": {"bits": 3, "group_size": 64, "sym": False}, "lm_head": {"bits": 8}}
    settings = Quantiser(bits=2).settings | {"dynamic": dynamic, "lm_head": True}
    edit_json(tmp_path / "config.json", quantization_config=settings)
    runner = open_runner(tmp_path)
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0].numpy()
    assert (runner.name, runner.precision) == ("fused", "gptq-int2")
    assert relative_errors(logits_of(runner, tokens), expected).mean() < 0.05


@pytest.mark.parametrize(("family", "layers"), [("bloom", "transformer.h"), ("starcoder2", "model.layers")])
def test_a_family_without_a_spec_gets_the_exact_weights_in_float32(tmp_path, family, layers):
    model = save_tiny_model(tmp_path, family)
    quantise_checkpoint(tmp_path, model.get_submodule(layers), layers, bits=3, desc_act=True)
    assert_same_scores(open_runner(tmp_path, "float32", threads=1), model)


def test_a_text_model_that_is_wrapped_in_an_image_model_loads(tmp_path):
    model = save_wrapped_model(tmp_path, "gemma3", True, as_published)
    quantise_checkpoint(tmp_path, model.model.language_model.layers, "language_model.model.layers", bits=2)
    assert_same_scores(open_runner(tmp_path, "float32", 1), model)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_codes_keep_their_width(tmp_path, bits):
    model, checkpoint = save_tiny_quantised(tmp_path, bits=bits), Checkpoint("tiny", tmp_path)
    matrices = [checkpoint.stored(name) for name in model.state_dict() if name.endswith("_proj.weight")]
    assert {matrix.format.bits for matrix in matrices} == {bits}
