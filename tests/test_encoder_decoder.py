"""Encoder-decoder models through a real server, against transformers' `generate()`."""

import pytest
import torch

from tests.support.seq2seq import ARCHITECTURES, save_tiny_seq2seq
from tests.support.wire import Wire
from warmchat.errors import StartupError
from warmchat.serving.load.loading import load_model
from warmchat.settings import Settings

QUESTION = "the quick brown fox jumps over a lazy dog"
LENGTH = 10
GREEDY = {"temperature": 0}


class Chat:
    def __init__(self, wire, model, tokenizer):
        self.wire, self.model, self.tokenizer = wire, model, tokenizer
        self.start = {"t5": [0], "bart": [3, 1]}[model.config.model_type]

    async def say(self, content=None, options=GREEDY, **fields):
        return await self.wire.turn(content, max_tokens=LENGTH, options=options, **fields)

    def generate(self, text, opening="", **options):
        prefix = torch.tensor([self.start + self.tokenizer.encode(opening, add_special_tokens=False)])
        inputs = self.tokenizer(text, return_tensors="pt").input_ids
        tokens = self.model.generate(inputs, decoder_input_ids=prefix, max_new_tokens=LENGTH, **options)[0]
        return self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


@pytest.fixture(params=ARCHITECTURES)
async def chat(request, start_server, tmp_path):
    model, tokenizer = save_tiny_seq2seq(tmp_path / "model", request.param)
    server = await start_server(
        load=load_model, model=str(tmp_path / "model"), chat_template="raw", no_read_ahead=False
    )
    await server.backend.loading
    wire = await Wire.open(server)
    yield Chat(wire, model, tokenizer)
    await wire.socket.close()


async def test_a_greedy_reply_equals_generate_and_streams_with_its_spaces(chat):
    reply = await chat.say(QUESTION)
    assert reply["content"] == chat.wire.text(reply["turn"]) == chat.generate(QUESTION)
    assert " " in reply["content"]


async def test_a_beam_search_equals_generate(chat):
    reply = await chat.say(QUESTION, {"beams": 3})
    assert reply["content"] == chat.generate(QUESTION, num_beams=3) != chat.generate(QUESTION)


async def test_an_opening_assistant_message_is_the_decoders_prefix(chat):
    reply = await chat.say(
        messages=[{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "red sky"}]
    )
    assert reply["content"] == chat.generate(QUESTION, "red sky")


async def test_a_follow_up_is_computed_afresh_even_after_prepare(chat):
    first = await chat.say(QUESTION)
    await chat.wire.send("prepare", content=" blue sky")
    second = await chat.say(" blue sky")
    assert second["content"] == chat.generate(f"{QUESTION}{first['content']} blue sky")
    assert (first["usage"]["cached_tokens"], second["usage"]["cached_tokens"]) == (0, 0)


async def test_prompt_scores_are_refused(chat):
    assert (await chat.wire.refused(QUESTION, options={"prompt_logprobs": 0}))["code"] == "unsupported"


def test_a_draft_model_is_refused(tmp_path):
    save_tiny_seq2seq(tmp_path, "t5")
    settings = Settings(model=str(tmp_path), draft_model=str(tmp_path), cache_dir=tmp_path / "cache", kv_memory="16MB")
    with pytest.raises(StartupError, match=r"--draft-model: .*cannot speculate"):
        load_model(settings, lambda *_: None)
