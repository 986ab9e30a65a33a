"""A GGUF's tokenizer, template and end tokens, against the tokenizer that they were written from."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from tests.support.gguf_files import save_tiny_gguf, tokenizer_metadata
from tests.support.loading import find, load
from tests.support.models import SMALL_MODEL
from tests.support.tokenizers import CHATML, CONTROLS, WORDS, byte_fallback, byte_level
from warmchat.models.tokenizer import load_tokenizer

PIECES = [
    *("Grüße aus Köln", "Привет, мир", "今日は良い天気", "مرحبا بالعالم", "नमस्ते", "👩‍👩‍👧🎉", "e\u0301", "\x00\x7f"),
    *("def f(x):\n\treturn x**2  # it's 1234567\r\n", "</s>", "<|im_", " ", "    ", "\n\n"),
    *CONTROLS,
    *WORDS,
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=12).map("".join)


def smollm():
    return Tokenizer.from_str(AutoTokenizer.from_pretrained(SMALL_MODEL).backend_tokenizer.to_str())


@pytest.fixture(scope="module", params=[byte_level, byte_fallback, smollm])
def tokenizers(request, tmp_path_factory):
    original, path = request.param(), tmp_path_factory.mktemp("gguf") / "files/tiny.gguf"
    metadata = {"tokenizer.ggml.merges": None} | tokenizer_metadata(original)
    if request.param is smollm:
        metadata |= {"tokenizer.ggml.pre": "smollm", "tokenizer.ggml.eos_token_id": 2}
    save_tiny_gguf(path, metadata=metadata)
    return original, load_tokenizer(find(path)).backend_tokenizer


@given(text=TEXTS)
def test_ids_and_text_equal_the_originals(tokenizers, text):
    original, rebuilt = tokenizers
    ids = original.encode(text).ids
    assert rebuilt.encode(text).ids == ids
    assert rebuilt.decode(ids, skip_special_tokens=False) == original.decode(ids, skip_special_tokens=False)


def test_the_template_end_tokens_and_sampling_defaults_come_from_the_file_alone(tmp_path):
    metadata = {"tokenizer.ggml.eos_token_id": 0, "general.sampling.top_p": 0.95}
    save_tiny_gguf(path := tmp_path / "files/tiny.gguf", metadata=metadata)
    (path.parent / "chat_template.jinja").write_text("another model's")
    (path.parent / "generation_config.json").write_text('{"eos_token_id": 7, "top_p": 0.1}')
    model = load(path, tmp_path / "cache")
    assert load_tokenizer(find(path)).chat_template == CHATML
    assert (set(model.end_tokens), model.defaults.top_p) == ({0, CONTROLS.index("<|im_end|>")}, 0.95)
