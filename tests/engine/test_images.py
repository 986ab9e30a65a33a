"""Images whose tokens attend both ways, or lie on a grid, under everything that the engine does to a prompt."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.image_models import ImageModel, Seeing, logprobs_of
from tests.support.loading import find
from tests.support.models import VOCABULARY, open_unquantised
from tests.support.vision import counted, noise
from warmchat.cache.types import NO_SESSION, CacheKey
from warmchat.engine.beams import BeamSearch
from warmchat.engine.prefetch import Prefetch
from warmchat.engine.speculative.draft_tokens import DraftKind, DraftToken
from warmchat.engine.speculative.head_drafter import HeadDrafter
from warmchat.prompt.multimodal import images
from warmchat.prompt.tokenizer import TokenizerCache
from warmchat.runners.hf.vision.tower import Vision
from warmchat.runners.interface import OutOfMemory
from warmchat.sampling.params import SamplingParams

MESSAGES = [["look at the old roof", noise(90, 37), noise(50, 70, seed=1), "hello"]]
SPANS, GRIDS = "gemma3", "qwen3_5"
BOTH = pytest.mark.parametrize("family", [SPANS, GRIDS])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {family: ImageModel(tmp_path_factory.mktemp("images"), family) for family in (SPANS, GRIDS)}
    return {family: (model, open_unquantised(model.folder)) for family, model in made.items()}


@pytest.fixture
def start(models, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)

    def start(family, step_tokens=256, **engine):
        model, runner = models[family]
        monkeypatch.setattr(runner, "step_tokens", step_tokens)
        return Seeing(find(model.folder), runner, **engine)

    return start


@pytest.fixture
def encoded(monkeypatch):
    return counted(monkeypatch, Vision, "embed")


def alone(seeing, max_tokens=4):
    return seeing.reply(seeing.prompt(MESSAGES), max_tokens)


def assert_identical(turn, expected):
    np.testing.assert_array_equal(logprobs_of(turn), logprobs_of(expected))


def image_starts(prompt):
    return [at for at, token in enumerate(prompt.tokens) if token < 0 <= prompt.tokens[at - 1]]


@BOTH
def test_steps_that_are_smaller_than_an_image_and_shared_with_other_replies_change_nothing(start, family):
    expected, seeing = alone(start(family)), start(family, step_tokens=16)
    neighbour = seeing.driver.add(range(10, 20), 200, session="other", owner=b"other")
    turns = [seeing.add(seeing.prompt(MESSAGES), session=name, owner=name.encode()) for name in "ab"]
    seeing.driver.finish()
    assert len(neighbour.tokens) == 200
    for turn in turns:
        assert_identical(turn, expected)


def test_a_span_that_has_lost_its_last_pages_is_computed_again_from_its_start(start):
    seeing = start(SPANS, tokens=256)
    expected, prompt = alone(seeing), seeing.prompt(MESSAGES)
    seeing.driver.run(range(10, 130), 1, session="other")  # it takes half of the pages
    turn = alone(seeing)
    assert turn.cached == image_starts(prompt)[1] < 128 < image_starts(prompt)[1] + 64
    assert_identical(turn, expected)


@BOTH
@pytest.mark.parametrize("typed", [None, 60])
def test_an_image_that_was_read_ahead_is_not_encoded_again(start, encoded, family, typed):
    expected, seeing = alone(start(family)), start(family)
    encoded.clear()
    prompt, key = seeing.prompt(MESSAGES), CacheKey(b"me", "s", purpose="unsent")
    seeing.driver.engine.prefetch(Prefetch(prompt.tokens[:typed], key, placeholders=prompt.new_embeddings()))
    seeing.driver.finish()
    turn = alone(seeing)
    if typed:  # which ends inside the first image
        assert turn.cached == (image_starts(prompt)[0] if family == SPANS else typed)
    else:
        assert turn.cached > len(prompt.tokens) - 32
    assert len(encoded) == 2
    assert_identical(turn, expected)


@BOTH
@pytest.mark.parametrize("purpose", ["turn", "background", "unsent"])
def test_other_text_right_after_an_image_needs_none_of_its_embeddings(start, encoded, family, purpose):
    edited = [[*MESSAGES[0][:-1], "and now"]]
    seeing = start(family)
    expected, seeing = seeing.reply(seeing.prompt(edited)), start(family)
    alone(seeing)
    encoded.clear()
    seeing.conversation = TokenizerCache()  # which held the images' embeddings
    prompt = seeing.prompt(edited)
    if purpose != "turn":
        key = CacheKey(b"me", "s", purpose=purpose)
        seeing.driver.engine.prefetch(Prefetch(prompt.tokens[:-1], key, placeholders=prompt.new_embeddings()))
        seeing.driver.finish()
    turn, image_end = seeing.reply(prompt), max(at for at, token in enumerate(prompt.tokens) if token < 0) + 1
    assert image_end % 32 and not encoded
    assert turn.cached >= (image_end if purpose == "turn" else len(prompt.tokens) - 1)
    assert_identical(turn, expected)


@pytest.mark.parametrize("session", ["s", NO_SESSION])
def test_forgetting_a_session_drops_the_states_at_its_images_ends(start, session):
    seeing = start(GRIDS)
    prompt, states = seeing.prompt(MESSAGES), seeing.driver.cache.saved_states.device.index
    seeing.reply(prompt, session=session)
    seeing.driver.cache.release(*_reusing(seeing, prompt))
    assert sum(len(node.tokens) < 32 for node in states.nodes()) == 2
    seeing.driver.engine.forget("s")
    seeing.driver.finish()
    assert not states.nodes()


def _reusing(seeing, prompt):
    """The session `s` takes over the prompt's pages, but not the states in them."""
    allocation = seeing.driver.cache.acquire([*prompt.tokens, 0], CacheKey(b"me", "s"))
    return allocation, prompt.tokens[: allocation.reused]


class Knowing:
    """A proposer of the right tokens."""

    def __init__(self, reply):
        self._reply, self._kind = reply, DraftKind("known", 0.99)

    def propose(self, sequences, budget):
        for each in sequences:
            tokens = self._reply[each.generated :][: budget.max_tokens[each]]
            each.draft.tokens = [DraftToken(token, self._kind, 0.99) for token in tokens]

    def end(self, sequence):
        pass


@BOTH
def test_draft_tokens_after_an_image_are_verified_at_the_right_positions(start, family):
    expected = alone(start(family), 12)
    turn = alone(start(family, proposers=[Knowing(expected.tokens)], token_cost=0.01), 12)
    assert turn.counts.accepted > 6
    assert_identical(turn, expected)


@BOTH
def test_a_prompt_with_images_is_scored_as_transformers_scores_it(start, models, family):
    seeing, model = start(family), models[family][0]
    turn = seeing.reply(seeing.prompt(MESSAGES), 0, score_prompt=SamplingParams(logprobs=0), max_scored_tokens=10)
    with torch.no_grad():
        inputs = model.inputs(MESSAGES)
        expected = model.model(**inputs).logits[0, :-1].log_softmax(-1).gather(1, inputs.input_ids[0, 1:, None])
    scores = [choice.logprob for _, choice in sorted(turn.prompt_choices.items())]
    np.testing.assert_allclose(scores, expected[:, 0], atol=0.02)


def test_beams_after_a_grid_are_scored_as_transformers_scores_them(start, models):
    seeing = start(GRIDS)
    turn = seeing.reply(seeing.prompt(MESSAGES), search=BeamSearch(3, 1), logprobs=0)
    _, expected = models[GRIDS][0].logprobs(MESSAGES, turn.tokens)
    np.testing.assert_allclose([each.logprob for each in turn.choices], expected[range(4), turn.tokens], atol=0.02)


def test_a_draft_head_is_given_the_positions_that_follow_a_grid(start, models):
    offsets, model = [], models[GRIDS][0]

    def step(batch, wanted):
        offsets.extend(each.rope_offset for each in batch)
        return np.zeros((len(batch), VOCABULARY), np.float32), [each.hidden for each in batch]

    seeing = start(GRIDS, token_cost=0.01)
    seeing.driver.engine.add_proposer(HeadDrafter(SimpleNamespace(step=step), seeing.driver.cache, VOCABULARY, 0.01))
    turn = seeing.add(seeing.prompt(MESSAGES), 8)
    while not turn.tokens:
        seeing.driver.step()
    seeing.driver.engine._core.scheduler.running[0].draft.hidden = np.zeros(128, np.float32)
    seeing.driver.finish()
    model.logprobs(MESSAGES, turn.tokens)
    assert set(offsets) == {model.model.model.rope_deltas.item()} != {0}


@BOTH
def test_an_image_comes_back_from_host_memory(start, encoded, family):
    seeing = start(family, tokens=256, states=4)
    cache = seeing.driver.cache
    cache.add_tiers(64, None, 0, 256)
    if cache.saved_states:
        cache.saved_states.add_tiers(16, None, 0)
    expected = alone(seeing)
    for first in (10, 20, 30):
        seeing.driver.run(range(first, first + 220), 1, session="other")
    seeing.conversation = TokenizerCache()
    assert_identical(alone(seeing), expected)
    assert len(encoded) == 2 and next(use.hits for use in cache.usage() if use.tier == "host") > 2
    cache.close()


def test_two_images_that_share_placeholder_ids_keep_their_own_embeddings(start, monkeypatch):
    expected = alone(start(GRIDS))
    monkeypatch.setattr(images, "placeholder_ids", lambda _, count: range(-count, 0))
    assert_identical(alone(start(GRIDS)), expected)


def test_a_span_that_never_fits_in_memory_fails_its_reply_and_no_other(start, monkeypatch):
    seeing = start(SPANS)
    submit = seeing.driver.runner.submit

    def submit_unless_large(batch):
        if any(segment.spans for segment in batch):
            raise OutOfMemory("scripted")
        return submit(batch)

    monkeypatch.setattr(seeing.driver.runner, "submit", submit_unless_large)
    assert alone(seeing).reason == "error"
    assert seeing.driver.run(range(10, 20), 3, logprobs=VOCABULARY).reason == "length"
