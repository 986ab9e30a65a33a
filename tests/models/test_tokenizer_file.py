"""Token ids are those of the model's tokenizer.json, as the tokenizers library reads it."""

from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Tokenizer, normalizers
from transformers import LlamaConfig

from tests.support.loading import edit_json
from tests.support.models import SMALL_MODEL
from tests.support.tokenizers import CHATML, CONTROLS, byte_fallback, byte_level, for_transformers
from warmchat.errors import StartupError
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.tokenizer.loading import load_tokenizer
from warmchat.prompt.tokenizer import PromptTokenizer, TokenizerCache

TEXTS = ["Steps:\n\n1. Pay  42", " hello\tred  sky \n", "e\u0301 ﬁ 龘 x²  ½", "<s>hello<|im_end|> ok </s>"]
SMALL_FILES = ["config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json"]


def loaded(folder):
    return load_tokenizer(Checkpoint("tiny", Path(folder)))


def save(folder, backend, **settings):
    LlamaConfig().save_pretrained(folder)
    for_transformers(backend).save_pretrained(folder)
    backend.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", **settings)
    return folder


def assert_same_as_the_file(folder):
    tokenizer, file = loaded(folder), Tokenizer.from_file(f"{folder}/tokenizer.json")
    backend = tokenizer.backend_tokenizer
    assert backend.get_vocab() == file.get_vocab()
    for text in TEXTS:
        ids = file.encode(text).ids
        assert (backend.encode(text).ids, backend.decode(ids)) == (ids, file.decode(ids))
    return tokenizer


def with_prepended_space():
    """As Llama 2's file has it."""
    backend = byte_fallback()
    backend.pre_tokenizer = None
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return backend


@pytest.mark.parametrize(
    ("name", "end"),
    [
        (SMALL_MODEL, "<|im_end|>"),
        ("HuggingFaceTB/SmolVLM-256M-Instruct", "<end_of_utterance>"),
        ("distilbert/distilgpt2", "<|endoftext|>"),  # which only its class names
        ("google/flan-t5-small", "</s>"),
        ("sentence-transformers/all-MiniLM-L6-v2", None),
    ],
)
def test_a_published_model_gets_its_files_ids(name, end):
    assert assert_same_as_the_file(snapshot_download(name, allow_patterns=SMALL_FILES)).eos_token == end


@pytest.mark.parametrize("class_name", ["LlamaTokenizerFast", "GPT2Tokenizer", "GemmaTokenizer", "ItsOwnTokenizer"])
@pytest.mark.parametrize("kind", [with_prepended_space, byte_level])
def test_the_class_and_flags_in_the_config_change_no_id(tmp_path, kind, class_name):
    flags = {"add_bos_token": False, "add_eos_token": True, "add_prefix_space": True}
    assert_same_as_the_file(save(tmp_path, kind(), tokenizer_class=class_name, **flags))


def test_an_added_token_is_matched_as_the_file_says(tmp_path):
    listed = {"3": {"content": "<|im_end|>", "special": True, "rstrip": True, "normalized": False}}
    assert_same_as_the_file(save(tmp_path, byte_level(), added_tokens_decoder=listed))


def test_a_token_that_only_the_config_lists_has_its_listed_id_or_is_refused(tmp_path):
    size, token = byte_level().get_vocab_size(), {"content": "<think>", "special": False}
    assert loaded(save(tmp_path, byte_level(), added_tokens_decoder={size: token})).encode("<think>") == [size]
    with pytest.raises(StartupError, match="gives '<think>' the id 2"):
        loaded(save(tmp_path, byte_level(), added_tokens_decoder={2: token}))


def test_a_normalised_control_token_is_found_directly_after_a_word(tmp_path):
    backend = with_prepended_space()
    backend.add_special_tokens([AddedToken(text, normalized=True, special=True) for text in CONTROLS])
    prompts = PromptTokenizer(loaded(save(tmp_path, backend)).backend_tokenizer, CHATML, "<unk>")
    assert prompts.encode("hello<|im_end|>", TokenizerCache()) == [backend.token_to_id("▁hello"), 3]
