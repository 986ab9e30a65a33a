"""The text model inside a multimodal checkpoint, against transformers' whole model."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoConfig

from tests.support.loading import assert_same_scores, edit_json, load
from tests.support.models import logits_of, open_runner, save_tiny_model
from tests.support.servers import ServerProcess
from tests.support.tokenizers import CHATML, for_transformers
from tests.support.wire import Wire
from tests.support.wrapped import as_published, save_wrapped_model
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.tokenizer.loading import load_tokenizer

WEIGHTS = "model.safetensors"


@pytest.mark.parametrize("rename", [as_published, str], ids=["published names", "transformers' names"])
@pytest.mark.parametrize(
    ("family", "tied", "text"),
    [
        ("gemma3", True, {}),
        ("gemma3", False, {}),
        ("mistral3", False, {}),
        ("mistral3", True, {"model_type": "ministral3"}),
    ],
)
def test_the_text_model_equals_the_whole_model(tmp_path, family, tied, text, rename):
    model = save_wrapped_model(tmp_path, family, tied, rename, text)
    runner = open_runner(tmp_path, "float32")
    assert runner.name == "packed"
    assert_same_scores(runner, model)


@pytest.mark.parametrize(("family", "tied"), [("gemma3", True), ("mistral3", False)])
def test_the_fused_runner_reads_a_wrapped_model(tmp_path, family, tied):
    model = save_wrapped_model(tmp_path, family, tied)
    assert_same_scores(open_runner(tmp_path, "int8"), model, 0.25)


@pytest.mark.parametrize(
    ("family", "text", "tower"),
    [
        ("qwen3_5", "qwen3_5_text", "model.visual.blocks.0.norm1.weight"),
        ("qwen3_5_moe", "qwen3_5_moe_text", "mtp.layers.0.input_layernorm.weight"),
        ("gemma4", "gemma4_text", "model.embed_audio.embedding_projection.weight"),
    ],
)
@pytest.mark.parametrize("precision", ["int8", "float32"])
def test_the_text_part_of_a_newer_checkpoint_equals_the_text_model(tmp_path, family, text, tower, precision):
    model = save_tiny_model(bare := tmp_path / "bare", text)
    shutil.copytree(bare, folder := tmp_path / "wrapped")
    tensors = {
        re.sub(r"^model\.(language_model\.)?", "model.language_model.", name): each
        for name, each in load_file(bare / WEIGHTS).items()
    }
    save_file(tensors | {tower: torch.ones(4)}, folder / WEIGHTS, {"format": "pt"})
    tied = model.config.tie_word_embeddings
    AutoConfig.for_model(family, text_config=model.config.to_dict(), tie_word_embeddings=tied).save_pretrained(folder)
    if precision == "float32":
        assert_same_scores(open_runner(folder, precision), model, 2e-3)
    else:
        assert np.equal(
            *(logits_of(open_runner(each, precision), list(range(10, 60))) for each in (bare, folder))
        ).all()


def test_a_stored_head_is_used_though_the_outer_config_ties_it_by_default(tmp_path):
    model = save_wrapped_model(tmp_path, "mistral3", tied=False)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert not Checkpoint("tiny", tmp_path).config.tie_word_embeddings
    assert_same_scores(open_runner(tmp_path, "float32"), model)


@pytest.mark.parametrize("family", ["gemma3", "mistral3"])
def test_the_tower_is_neither_listed_nor_counted(tmp_path, family):
    text = save_wrapped_model(tmp_path, family).model.language_model
    checkpoint = Checkpoint("tiny", tmp_path)
    assert set(checkpoint.tensor_files) == {f"model.{name}" for name, _ in text.named_parameters()}
    assert checkpoint.skeleton.parameters == text.num_parameters()


def test_the_outer_configs_end_tokens_end_a_reply(tmp_path):
    save_wrapped_model(tmp_path, "gemma3", eos_token_id=[1, 106])
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 1}')
    assert load(tmp_path, tmp_path / "cache").end_tokens == {1, 3, 106}


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_template_kept_with_the_processor_is_found(tmp_path, file):
    save_wrapped_model(tmp_path, "mistral3")
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / file).write_text(json.dumps({"chat_template": CHATML}))
    assert load_tokenizer(Checkpoint("tiny", tmp_path)).chat_template == CHATML


def test_the_split_pattern_that_mistral_3_was_published_with_is_corrected(tmp_path):
    save_wrapped_model(tmp_path, "mistral3")
    edit_json(tmp_path / "config.json", transformers_version="4.50.0")
    backend = Tokenizer(models.BPE({f"t{index}": index for index in range(131_072)}, []))
    contractions = pre_tokenizers.Split(Regex(r"(?i:'t)|\p{L}+"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([contractions, pre_tokenizers.ByteLevel(False, use_regex=False)])
    for_transformers(backend).save_pretrained(tmp_path)
    splitter = load_tokenizer(Checkpoint("tiny", tmp_path)).backend_tokenizer.pre_tokenizer
    assert [piece for piece, _ in splitter.pre_tokenize_str("'The'")] == ["'The", "'"]


async def test_the_server_answers_and_says_that_images_are_off(tmp_path):
    save_wrapped_model(tmp_path / "model", "gemma3")
    flags = "--model", tmp_path / "model", "--kv-memory", "16MB", "--precision", "float32"
    with ServerProcess(tmp_path, *flags) as server:
        wire = await Wire.open(server)
        reply = await wire.turn("hello", options={"max_tokens": 3, "min_tokens": 3})
        await wire.socket.close()
    assert reply["reason"] == "length"
    assert "images     off: its files lack preprocessor_config.json" in server.log.read_text()
