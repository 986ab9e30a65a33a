"""A chat model without a template is refused, and a base model gets the plain one."""

import shutil
from contextlib import nullcontext

import pytest
from tokenizers import Tokenizer, models
from transformers import TokenizersBackend

from tests.support.gguf_files import save_tiny_gguf
from tests.support.loading import edit_json, load
from tests.support.tokenizers import CHATML
from warmchat.errors import StartupError
from warmchat.models.checkpoint import Checkpoint
from warmchat.prompt.template.needs import check_needs_no_template
from warmchat.prompt.template.sources import PLAIN
from warmchat.serving.load.loading import load_model


@pytest.fixture
def folder(tmp_path, tiny_llama):
    """A ChatML model that ends its replies with `<|im_end|>`."""
    folder = shutil.copytree(tiny_llama[0], tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    return folder


def template_of(path, **settings):
    return load(path, path.parent / "cache", **settings).prompts.template.source


def test_a_chat_model_needs_the_flag(folder):
    with pytest.raises(StartupError, match=r"no chat template.*<\|im_end\|>.*--chat-template"):
        template_of(folder)
    assert template_of(folder, chat_template=CHATML) == CHATML
    assert template_of(folder, chat_template="plain") == PLAIN


def test_a_base_model_with_its_chat_models_vocabulary_keeps_the_plain_template(folder):
    edit_json(folder / "tokenizer_config.json", eos_token="<unk>")
    edit_json(folder / "generation_config.json", eos_token_id=0)
    assert template_of(folder) == PLAIN
    edit_json(folder / "generation_config.json", eos_token_id=[0, 3])
    with pytest.raises(StartupError, match="--chat-template"):
        template_of(folder)


def test_a_gguf_is_judged_by_its_declared_end_token_and_its_name(tmp_path):
    def saved(name, metadata):
        save_tiny_gguf(path := tmp_path / name / "tiny.gguf", metadata={"tokenizer.chat_template": None} | metadata)
        return path

    base = {"tokenizer.ggml.eos_token_id": 0}
    assert template_of(saved("a", base)) == PLAIN
    for path in (saved("b", {}), saved("c", base | {"general.finetune": "Instruct"})):
        with pytest.raises(StartupError, match="--chat-template"):
            template_of(path)


@pytest.mark.parametrize(
    ("name", "marker", "is_refused"),
    [
        ("owner/gemma-2-2b-it", "<start_of_turn>", True),
        ("sha256-0123", "<start_of_turn>", True),
        ("base/tuned", "[INST]", True),
        ("owner/granite-base-sft", "<|start_of_role|>", True),
        ("owner/Llama-3-8B-Instruct", "<|eot_id|>", True),
        ("owner/Llama-3-8B", "<|eot_id|>", False),
        ("owner/gemma-3-1b-pt", "<start_of_turn>", False),
        ("owner/granite-3.1-2b-base", "<|start_of_role|>", False),
        ("owner/vicuna-chat", "word", False),
    ],
)
def test_where_the_end_tokens_do_not_tell_the_name_does(tmp_path, name, marker, is_refused):
    tokenizer = TokenizersBackend(
        tokenizer_object=Tokenizer(models.BPE({"<eos>": 0, marker: 1}, [])), eos_token="<eos>"
    )
    arguments = Checkpoint(name, tmp_path), tokenizer, frozenset({0})
    with pytest.raises(StartupError, match="--chat-template") if is_refused else nullcontext():
        check_needs_no_template(*arguments)


async def test_a_model_that_is_loaded_on_demand_is_refused_too(start_server, folder, tiny_llama):
    settings = {"device": "cpu", "precision": "float32", "threads": 1, "chat_template": CHATML}
    server = await start_server(load=load_model, model=str(tiny_llama[0]), allow_model=[str(folder)], **settings)
    await server.backend.loading
    body = {"model": str(folder), "messages": [{"role": "user", "content": "hello"}], "max_tokens": 1}
    response = await server.http.post("/v1/chat/completions", json=body)
    assert response.is_error and "--chat-template" in response.json()["error"]["message"]
