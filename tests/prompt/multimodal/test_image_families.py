"""Each family's images, from the message to the logits, against transformers' whole model and its processor."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.image_models import IMAGE_FAMILIES, ImageModel, Seeing, assert_sees_as_transformers, logprobs_of
from tests.support.loading import edit_json, find
from tests.support.models import open_runner, open_unquantised
from tests.support.tokenizers import CHATML
from tests.support.vision import noise, saved, url_of
from warmchat.prompt.multimodal.image_files import BadImage

WIDE, TALL = noise(90, 37), noise(26, 61, seed=1)
FIRST = [["look at ", WIDE, " and ", TALL, WIDE, "the old roof"]]
SECOND = [*FIRST, ["red"], [TALL, "and this"]]
FUSED_TOLERANCE = 0.02  # its pages are float16


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    models = {}

    def model_of(family):
        if family not in models:
            models[family] = ImageModel(tmp_path_factory.mktemp("images"), family)
        return models[family]

    return model_of


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_the_fused_runner_sees_as_transformers_does_and_the_same_warm_as_cold(tiny, family, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    model = tiny(family)
    seeing = Seeing(find(model.folder), open_unquantised(model.folder))
    first = seeing.reply(prompt := seeing.prompt(FIRST))
    warm = assert_sees_as_transformers(seeing, model, SECOND, FUSED_TOLERANCE)
    cold = seeing.reply(seeing.prompt(SECOND), owner=b"other", session="other")
    assert (first.cached, cold.cached) == (0, 0) and warm.cached >= len(prompt.tokens) - 32
    np.testing.assert_array_equal(logprobs_of(warm), logprobs_of(cold))


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_the_other_runners_see_as_transformers_does(tiny, family):
    model = tiny(family)
    seeing = Seeing(find(model.folder), open_runner(model.folder, "float32"))
    seeing.reply(seeing.prompt(FIRST))
    assert_sees_as_transformers(seeing, model, SECOND, 5e-4)


@pytest.mark.parametrize(
    ("family", "most_tokens", "detail", "options"),
    [
        ("qwen3_vl", 20, {}, {"size": {"shortest_edge": 256, "longest_edge": 20 * 8 * 8}}),
        ("gemma4", 100, {}, {"max_soft_tokens": 70}),
        ("gemma4_unified", None, {"detail": "low"}, {"max_soft_tokens": 70}),
    ],
)
def test_a_smaller_budget_is_the_processors_own(tiny, family, most_tokens, detail, options):
    model = tiny(family)
    seeing = Seeing(find(model.folder), open_runner(model.folder, "float32"), most_tokens)
    assert_sees_as_transformers(seeing, model, FIRST, 5e-4, detail, **options)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "gemma4"])
def test_an_image_of_any_shape_is_counted_as_the_processor_counts_it_or_refused(tiny, family):
    model = tiny(family)
    encoder = Seeing(find(model.folder), open_unquantised(model.folder)).encoder
    for size in [(1, 1), (5, 3), (33, 33), (700, 500), (4, 790), (150, 2), (900, 3)]:
        url = url_of(saved(image := noise(*size)))
        if (family, size) == ("qwen3_vl", (900, 3)):
            with pytest.raises(BadImage, match=r"900 x 3 pixels: .*aspect ratio"):
                encoder.check(url)
            continue
        opened = encoder.open(url)
        expected = (model.inputs([[image]]).input_ids == model.model.config.image_token_id).sum()
        rows = next(iter(opened.placeholders.values())).block.rows().result()
        assert len(rows) == len(opened.placeholders) == encoder.count_tokens(url, low_detail=False) == expected
        assert encoder.fewest_tokens(low_detail=False) <= expected


def test_a_template_gets_strings_where_it_takes_them_and_an_image_that_it_would_drop(tiny):
    model = tiny("qwen3_vl")
    checkpoint, runner = find(model.folder), open_unquantised(model.folder)
    usual, text_only = Seeing(checkpoint, runner), Seeing(checkpoint, runner, template=CHATML)
    assert text_only.prompt(SECOND).tokens == usual.prompt(SECOND).tokens
    assert text_only.prompt([["hello"]]).text == "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"


def test_a_tower_in_fp8_is_widened_and_one_whose_file_changes_before_its_first_image_is_not_used(tmp_path):
    model, path = ImageModel(tmp_path, "qwen3_vl"), tmp_path / "model.safetensors"
    weights, name = (
        {key: each.clone() for key, each in load_file(path).items()},
        "model.visual.merger.linear_fc2.weight",
    )
    weights[name], weights[f"{name}_scale"] = (weights[name] * 4).to(torch.float8_e4m3fn), torch.tensor(0.25)
    model.model.get_parameter(name).data = weights[name].float() / 4
    save_file(weights, path, {"format": "pt"})
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8"})
    runner = open_runner(tmp_path, "float32")
    assert_sees_as_transformers(Seeing(find(tmp_path), runner), model, FIRST, 5e-4)
    seeing = Seeing(find(tmp_path), runner)
    save_file(weights | {"other": torch.zeros(1)}, path, {"format": "pt"})
    with pytest.raises(OSError, match="files have changed"):
        seeing.prompt(FIRST).placeholders[0].block.rows().result()
