"""Drafting with a model that has another tokenizer."""

import dataclasses
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.parrot import Parrot
from tests.support.scripted import TOKEN_BYTES, ScriptedRunner
from tests.support.servers import until
from tests.support.tokenizers import CHATML, byte_fallback, byte_level, bytes_only, for_transformers
from tests.support.wire import Wire
from warmchat.client import Sessions
from warmchat.output.vocabulary import Vocabulary
from warmchat.sampling.params import SamplingParams
from warmchat.sampling.sampler import choose
from warmchat.serving import text_translation
from warmchat.serving.load.draft import draft_text
from warmchat.serving.local_model import LoadedDraft
from warmchat.serving.text_translation import HISTORY_CHARACTERS, DraftText, TextTranslation, recent_messages
from warmchat.sessions.session_kv import cache_name
from warmchat.store.interface import SessionKey

TOKENIZERS = {"bytes": bytes_only(), "words": byte_level(), "sentencepiece": byte_fallback()}
VOCABULARIES = {name: Vocabulary(tokenizer) for name, tokenizer in TOKENIZERS.items()}
vocabularies = st.sampled_from(list(VOCABULARIES.values()))
texts = st.lists(st.sampled_from(["Rain", " falls", " on", "\n", "  ", "é", "龘", "🦩", "x", "."]), max_size=80).map(
    "".join
)


def translation(target, draft, opening=""):
    return TextTranslation(target, DraftText(draft, None, lambda messages: []), (), opening)


@given(vocabularies, vocabularies, texts)
def test_the_draft_model_reads_the_reply_so_far_unless_it_ends_inside_a_character(target, draft, text):
    reply, translating = target.encode(text), translation(target, draft, "So")
    for length in range(len(reply) + 1):
        written, tokens = b"So" + target.spell(reply[:length]), translating.to_draft_model(reply[:length])
        is_whole = written.decode(errors="ignore").encode() == written
        assert draft.spell(tokens) == written if is_whole else tokens is None


@given(vocabularies, vocabularies, texts)
def test_a_draft_is_the_targets_own_tokens_for_its_whole_characters(target, draft, text):
    pieces = draft.encode(text)[:12]
    guesses = translation(target, draft).to_target(pieces)
    assert [each.token for each in guesses] == target.encode(draft.spell(pieces).decode(errors="ignore"))
    assert all(target.spell([each.token]) in draft.spell(pieces[i] for i in each.pieces) for each in guesses)


def test_a_control_token_of_either_model_ends_a_draft():
    target, draft = VOCABULARIES["bytes"], VOCABULARIES["words"]
    assert translation(target, draft).to_target([*draft.encode("ok"), draft.specials["<|im_end|>"]]) is None
    assert translation(target, draft).to_target([*draft.encode("<"), *draft.encode("s>")]) is None


def test_a_long_reply_and_a_long_history_are_read_through_windows_that_seldom_move(monkeypatch):
    monkeypatch.setattr(text_translation, "REPLY_TOKENS", 200)
    monkeypatch.setattr(text_translation, "REPLY_STEP", 100)
    vocabulary = VOCABULARIES["bytes"]
    reply, translating = vocabulary.encode(" ".join(map(str, range(300)))), translation(vocabulary, vocabulary)
    windows = [translating.to_draft_model(reply[:length]) for length in range(10, len(reply))]
    assert max(map(len, windows)) < 260 and len({tuple(each[:10]) for each in windows}) <= 11

    history = [{"role": "tool", "content": f"{number:03}" * 40} for number in range(100)]
    recent = [recent_messages(history[:end]) for end in range(1, 101)]
    assert max(sum(len(each["content"]) for each in messages) for messages in recent) <= HISTORY_CHARACTERS
    assert len({messages[0]["content"] for messages in recent}) <= 7 and recent[-1][-1]["content"] == "099" * 40


def test_tokens_of_the_same_text_draw_the_same_noise_and_no_two_of_one_vocabulary_do():
    letters, choices = "Rafo.", []
    for name, vocabulary in VOCABULARIES.items():
        keys = vocabulary.noise_keys(size := TOKENIZERS[name].get_vocab_size() + 5)
        assert len(set(keys.tolist())) == size
        logits = np.full(size, -np.inf, np.float32)
        logits[[vocabulary.encode(letter)[0] for letter in letters]] = 0
        drawn = [choose(logits, SamplingParams(1.0, seed=7, noise_keys=keys), at).token for at in range(60)]
        choices.append(vocabulary.spell(drawn).decode())
    assert len(set(choices)) == 1 and set(choices[0]) == set(letters)


class Rambler(ScriptedRunner):
    """Gives each letter a logit that depends on the last letter alone, whatever its tokenizer."""

    def __init__(self, tokenizer):
        super().__init__(vocabulary=tokenizer.get_vocab_size())
        self._spelling, self.read = Vocabulary(tokenizer), set()
        self._letters = [self._spelling.encode(letter)[0] for letter in "Rainfls "]

    def score(self, row, tokens):
        text = self._spelling.spell(tokens)
        self.read.add(text)
        row[:] = -100
        row[self._letters] = np.random.default_rng(zlib.crc32(text[-1:])).normal(size=len(self._letters))


@pytest.fixture
def start_rambling(start_server):
    """The model has a token for each byte, and its draft model has longer ones too."""

    async def start(**changes):
        parrot, small = Parrot(), Rambler(TOKENIZERS["words"])
        parrot.score, parrot.token_cost = Rambler(TOKENIZERS["bytes"]).score, 0.01
        text = draft_text(for_transformers(byte_level(), CHATML), small.vocabulary)
        draft = LoadedDraft("small", small, small.open_cache(4096 * TOKEN_BYTES), 4096, 0.01, text)
        server = await start_server(
            load=lambda *given: dataclasses.replace(parrot.load(*given), draft=draft), **changes
        )
        await server.backend.loading
        server.draft = draft
        return server

    return start


@pytest.mark.parametrize(
    ("options", "least_accepted"),
    [
        ({}, 0.75),
        ({"repetition_penalty": 1.3, "stop": ["RRRR"]}, 0.2),
        ({"json_schema": {"type": "string", "minLength": 150}}, 0.2),
    ],
)
async def test_a_sampled_reply_is_guessed_and_never_changed(start_rambling, options, least_accepted):
    wire = await Wire.open(await start_rambling())
    options |= {"temperature": 1, "seed": 5, "logprobs": 2}
    replies = [
        await wire.turn("Go on.", parent="root", max_tokens=120, options=options | {"draft_tokens": count})
        for count in (0, 15)
    ]
    scores = [
        [score for each in wire.events if each["turn"] == reply["turn"] for score in each.get("tokens", ())]
        for reply in replies
    ]
    assert replies[0]["content"] == replies[1]["content"] and scores[0] == scores[1]
    usage = replies[1]["usage"]
    assert usage["accepted_tokens"] > least_accepted * usage["completion_tokens"] > 10


async def test_the_draft_model_reads_ahead_never_reads_the_servers_prompt_and_forgets(start_rambling):
    server = await start_rambling(no_read_ahead=False, system_prompt="Hidden rules")
    wire, small = await Wire.open(server), server.draft.runner
    await wire.send("prepare", content="Rain falls. " * 20, options={"logits": True})  # so no reply is begun ahead
    await until(lambda: server.generator.engine.head_start(cache_name(SessionKey("default", "s"))))
    await until(lambda: server.generator.engine.is_idle)
    read_ahead = sum(count for batch in small.batches for _, count in batch)
    small.batches.clear()
    await wire.turn("Rain falls. " * 20, options={"temperature": 1})
    assert small.batches[0][0][0] >= read_ahead > 50
    assert all(b"Rain falls." in text and b"Hidden" not in text for text in small.read)
    assert server.draft.cache.device.index.nodes()
    await Sessions(server.url).delete("s")
    assert not server.draft.cache.device.index.nodes()
