"""A GGUF's tokenizer, template and end tokens, against the tokenizer that they were written from."""

import numpy as np
import pytest
from gguf import TokenType
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from tests.support.gguf_files import save_tiny_gguf, tokenizer_metadata, write_gguf
from tests.support.loading import find, load
from tests.support.models import SMALL_MODEL
from tests.support.tokenizers import CHATML, CONTROLS, WORDS, byte_fallback, byte_level
from warmchat.errors import StartupError
from warmchat.models.files.gguf import open_checkpoint
from warmchat.models.tokenizer.loading import load_tokenizer

PIECES = [
    *("Grüße aus Köln", "Привет, мир", "今日は良い天気", "مرحبا بالعالم", "नमस्ते", "👩‍👩‍👧🎉", "e\u0301", "\x00\x7f"),
    *("def f(x):\n\treturn x**2  # it's 1234567\r\n", "</s>", "<|im_", " ", "    ", "\n\n"),
    *CONTROLS,
    *WORDS,
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=12).map("".join)


def smollm():
    return Tokenizer.from_file(str(find(SMALL_MODEL).folder / "tokenizer.json"))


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


def vocabulary_file(tmp_path, original, architecture="llama", extra=(), rows=None, **keys):
    """A file with only a tokenizer and an embedding table. `extra` holds further tokens, each with its type."""
    metadata, extra = tokenizer_metadata(original), dict(extra)
    metadata["tokenizer.ggml.tokens"] += extra
    metadata["tokenizer.ggml.token_type"] += map(int, extra.values())
    if "tokenizer.ggml.scores" in metadata:
        metadata["tokenizer.ggml.scores"] += [-1000.0] * len(extra)
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    table = np.zeros((rows or len(metadata["tokenizer.ggml.tokens"]), 2), np.float32)
    path = write_gguf(tmp_path / "vocabulary.gguf", architecture, metadata, {"token_embd.weight": table})
    return open_checkpoint("vocabulary", [path], None)


@pytest.mark.parametrize(
    ("make", "architecture", "keys", "has_bos"),
    [
        (byte_level, "llama", {"pre": "llama-bpe"}, True),
        (byte_level, "llama", {"pre": "tekken"}, True),
        (byte_level, "lfm2", {"pre": "lfm2"}, True),
        (byte_level, "llama", {"pre": "llama-bpe", "add_bos_token": False}, False),
        (byte_level, "smollm3", {"pre": "smaug-bpe"}, False),
        (byte_level, "olmo3", {"pre": "llama-bpe", "scores": [0.0] * 340}, False),
        (byte_level, "qwen2", {"pre": "qwen2"}, False),
        (byte_fallback, "llama", {"bos_token_id": None}, True),
        (byte_fallback, "gemma4", {"model": "gemma4"}, True),
        (byte_fallback, "gemma4", {"add_bos_token": False}, True),
    ],
)
def test_a_text_starts_with_bos_where_its_model_expects_one(tmp_path, make, architecture, keys, has_bos):
    tokenizer = vocabulary_file(tmp_path, make(), architecture, **keys).tokenizer()
    assert (tokenizer.encode("hello")[0] == CONTROLS.index("<s>")) == has_bos


@pytest.mark.parametrize(
    ("architecture", "keys", "spelling"),
    [
        ("llama", {}, "▁red<s>▁red<s>▁red"),
        ("llama", {"metaspace.prepend_scheme": "first"}, "▁red<s>red<s>▁red"),
        ("llama", {"add_space_prefix": False}, "red<s>red<s>▁red"),
        *((gemma, {}, "red<s>red<s>▁red") for gemma in ("gemma2", "gemma3", "gemma4")),
    ],
)
def test_a_space_is_put_before_text_as_the_model_was_trained(tmp_path, architecture, keys, spelling):
    keys = {"metaspace.prepend_scheme": None} | keys
    tokenizer = vocabulary_file(tmp_path, byte_fallback(), architecture, **keys).tokenizer()
    assert "".join(tokenizer.tokenize("red<s>red<s> red")) == spelling


def test_gemmas_markers_are_control_tokens_even_if_typed_as_normal(tmp_path):
    extra = dict.fromkeys(("<eos>", "<|turn>", "</s>"), TokenType.NORMAL)
    checkpoint = vocabulary_file(tmp_path, byte_fallback(), "gemma4", extra)
    tokenizer, ends = checkpoint.tokenizer(), checkpoint.generation_config()["eos_token_id"]
    assert tokenizer.convert_ids_to_tokens(ends) == ["<|im_end|>", "<eos>"]
    assert tokenizer.tokenize("<|turn><eos>") == ["<|turn>", "<eos>"]
    assert tokenizer.decode(tokenizer.encode("<|turn></s><eos>"), skip_special_tokens=True) == "</s>"


def test_ollamas_list_of_end_tokens_is_read(tmp_path):
    checkpoint = vocabulary_file(tmp_path, byte_level(), eos_token_ids=[2, 99999])
    assert checkpoint.generation_config()["eos_token_id"] == [2, 3]


def test_an_added_token_with_no_embedding_stays_plain_text(tmp_path):
    rows, extra = byte_fallback().get_vocab_size(), {"<image_soft_token>": TokenType.USER_DEFINED}
    tokenizer = vocabulary_file(tmp_path, byte_fallback(), "gemma3", extra, rows).tokenizer()
    assert max(tokenizer.encode("<image_soft_token>")) < rows


@pytest.mark.parametrize("pre", [None, "default"])
@pytest.mark.parametrize(
    ("architecture", "controls", "pieces"),
    [
        ("llama", ["<|begin_of_text|>", "<|start_header_id|>", "<|eot_id|>"], ["123", "4", ".Ċ"]),
        ("llama", ["<gh_stars>", "<jupyter_start>"], [*"1234.Ċ"]),
        ("mistral3", [], [*"1234", ".Ċ"]),
        ("gptoss", [], ["123", "4", ".Ċ"]),
        ("gpt2", [], ["1234", ".", "Ċ"]),
    ],
)
def test_an_unnamed_pre_tokenizer_is_recognised(tmp_path, pre, architecture, controls, pieces):
    extra = dict.fromkeys(controls, TokenType.CONTROL)
    backend = vocabulary_file(tmp_path, byte_level(), architecture, extra, pre=pre).tokenizer().backend_tokenizer
    assert [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str("1234.\n")] == pieces


def test_an_unnamed_pre_tokenizer_is_not_guessed(tmp_path):
    with pytest.raises(StartupError, match=r"does not name its pre-tokenizer .* convert the model again"):
        vocabulary_file(tmp_path, byte_level(), pre="default").tokenizer()
