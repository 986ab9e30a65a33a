import json
import shutil

import pytest

from tests.support.loading import load
from warmchat.serving.load.generation_config import sampling_defaults

UNSET = {"temperature": 0.7, "draft_tokens": 15}


@pytest.mark.parametrize(
    ("config", "meaning"),
    [
        ({"top_k": -1}, {"top_k": 0}),
        ({"top_k": 0}, {"top_k": 0}),
        ({"top_k": 50, "top_p": 0}, {"top_k": 1, "top_p": 1}),
        ({"top_p": -1, "min_p": -1, "repetition_penalty": 0}, {"top_p": 1, "min_p": 0, "repetition_penalty": 1}),
        ({"top_k": 40.0}, {"top_k": 40}),
        ({"top_k": False}, {"top_k": 0}),
        (dict.fromkeys(["temperature", "top_k", "top_p", "do_sample"]), {}),
        ({"temperature": 0, "do_sample": True}, {"temperature": 0}),
        ({"temperature": 0.9, "do_sample": False}, {"temperature": 0}),
    ],
)
def test_values_are_read_as_their_authors_mean_them(config, meaning, caplog):
    assert (sampling_defaults(config).given(), caplog.text) == (UNSET | meaning, "")


@pytest.mark.parametrize("bad", [{"top_p": 95}, {"temperature": "warm"}, {"top_k": 0.5}, {"temperature": float("nan")}])
def test_an_unusable_value_is_left_out_with_a_warning(bad, caplog):
    assert sampling_defaults(bad | {"min_p": 0.1}).given() == UNSET | {"min_p": 0.1}
    assert next(iter(bad)) in caplog.text


@pytest.mark.parametrize(("given", "end_tokens"), [(None, {3}), ([7, "</s>", -1], {3, 7}), (["<s>", "9"], {1, 3, 9})])
def test_a_strange_file_does_not_stop_the_start(tmp_path, tiny_llama, given, end_tokens):
    folder = shutil.copytree(tiny_llama[0], tmp_path / "model")
    config = {"top_k": -1, "top_p": 0, "max_new_tokens": -1, "eos_token_id": given}
    (folder / "generation_config.json").write_text(json.dumps(config))
    model = load(folder, tmp_path / "cache")
    assert (model.defaults.top_k, model.defaults.top_p, model.end_tokens) == (1, 1, end_tokens)
