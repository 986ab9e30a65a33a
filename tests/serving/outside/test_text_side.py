"""The text side of a model is read without its weights."""

import json

import pytest
from tokenizers import Tokenizer

from tests.support.gguf_files import save_tiny_gguf
from tests.support.models import save_tiny_model
from tests.support.tokenizers import CHATML, byte_level
from warmchat.serving.outside.text_process import read


@pytest.mark.parametrize("form", ["safetensors", "gguf", "unknown architecture"])
def test_no_weights_are_downloaded(hub, tmp_path, form):
    folder = tmp_path / "source/tiny"
    if form == "gguf":
        save_tiny_gguf(folder / "tiny-Q4_K_M.gguf")
    else:
        save_tiny_model(folder, "llama")
    if form == "unknown architecture":
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"model_type": "next_year", "architectures": ["New"]}))
    hub.publish("org/tiny", folder)
    text = read("org/tiny:Q4_K_M" if form == "gguf" else "org/tiny", None, None)
    assert not [file for file in hub.downloads if file.endswith((".safetensors", ".gguf"))]
    assert text["settings"]["chat_template"] == CHATML
    assert Tokenizer.from_str(text["backend"]).encode("red sky é").ids == byte_level().encode("red sky é").ids
