"""LongRoPE: once a sequence is longer than the model's original length, all of its KV must be computed again."""

import zlib

import pytest

from tests.support.engines import Driver
from tests.support.scripted import PAGE, TOKEN_BYTES, ScriptedRunner
from warmchat.cache.disk.files import PageFiles
from warmchat.cache.types import NO_SALT, NO_SESSION, CacheKey
from warmchat.engine.prefetch import Prefetch
from warmchat.engine.speculative.draft_model import DraftModel
from warmchat.runners.interface import Accelerated, Segment

LIMIT = 30
LONG = 1000  # added to a token's KV when it is computed under the long variant


def next_token(kv):
    return 70 + zlib.crc32(repr(kv).encode()) % 150


def cold(prompt, count):
    """Each token from a forward pass over the whole sequence, with no cache."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token([token + LONG * (len(tokens) > LIMIT) for token in tokens]))
    return tokens[len(prompt) :]


class LongRope(ScriptedRunner):
    """Its output depends on the variant that each cached token was computed under."""

    def __init__(self, limit=LIMIT, script=next_token):
        super().__init__(script)
        self.limit = limit

    def rope_variant(self, length):
        return int(length > self.limit)

    def submit(self, batch):
        marked = [
            Segment([token + LONG * each.rope_variant for token in each.tokens], each.start, each.pages, each.logits)
            for each in batch
        ]
        return super().submit(marked)


class Overlapping(LongRope, Accelerated):
    can_overlap, overlapped = True, 0
    check_positions = switch = warm_up = upload_logits = None

    def submit(self, batch, after=None):
        if after:
            self.overlapped += 1
            batch = [
                Segment([pick().token], each.start, each.pages, rope_variant=each.rope_variant)
                for each, pick in zip(batch, after.collect(), strict=True)
            ]
        return super().submit(batch)


def draft_model(runner):
    return DraftModel(runner, runner.open_cache(4096 * TOKEN_BYTES), 4096, runner.vocabulary, 0.05)


@pytest.fixture
def driver():
    return Driver(LongRope())


def test_a_reply_that_crosses_the_limit_is_prefilled_again_once(driver):
    turn = driver.run(range(20), 25)
    assert turn.tokens == cold(range(20), 25)
    assert [batch for batch in driver.runner.batches if batch[0][1] > 1] == [[(0, 20)], [(0, LIMIT + 1)]]


def test_each_variant_reuses_its_own_pages_only(driver):
    for length, cached in [(20, 0), (40, 0), (25, 20), (45, 40), (LIMIT, 25), (LIMIT + 1, LIMIT)]:
        turn = driver.run(range(length), 1)
        assert (turn.tokens, turn.cached) == (cold(range(length), 1), cached)


def test_a_shared_system_prompt_is_cached_once_for_each_variant(driver):
    driver.engine.prefetch(Prefetch(list(range(10)), CacheKey(NO_SALT, NO_SESSION, 10, "background")))
    driver.finish()
    for owner, length, cached in [("ann", 40, 0), ("bob", 40, 8), ("cy", 20, 10)]:
        turn = driver.run(range(length), 3, owner, owner.encode(), shared_length=10)
        assert (turn.tokens, turn.cached) == (cold(range(length), 3), cached)


@pytest.mark.parametrize("purpose", ["unsent", "background"])
@pytest.mark.parametrize(
    ("prefetched", "sent", "cached"), [(20, 40, 0), (40, 20, 0), (20, 25, 20), (35, 40, 35), (LIMIT, LIMIT + 1, LIMIT)]
)
def test_a_prefetch_serves_only_a_prompt_of_its_own_variant(driver, purpose, prefetched, sent, cached):
    driver.prefetch(range(prefetched), purpose=purpose)
    driver.finish()
    turn = driver.run(range(sent), 3)
    assert (turn.tokens, turn.cached) == (cold(range(sent), 3), cached)


@pytest.mark.parametrize("length", [LIMIT - 1, LIMIT, LIMIT + 1])
def test_a_whole_prompt_prefetched_at_the_limit_gives_the_cold_reply(driver, length):
    driver.prefetch(range(length), whole=True)
    driver.finish()
    assert driver.run(range(length), 5).tokens == cold(range(length), 5)


@pytest.mark.parametrize("restart", [False, True])
def test_pages_on_disk_are_found_by_their_own_variant_only(tmp_path, restart):
    def replica():
        driver = Driver(LongRope())
        driver.cache.add_tiers(0, PageFiles(tmp_path, "model", PAGE * TOKEN_BYTES), 100, 64)
        return driver

    for written, sent, cached in [(24, 40, 0), (40, 44, 40)]:
        writer, reader = replica(), None if restart else replica()
        writer.run(range(written), 1, shared_length=10)
        writer.engine.close()
        reader = reader or replica()
        turn = reader.run(range(sent), 1, shared_length=10)
        assert (turn.tokens, turn.cached) == (cold(range(sent), 1), cached)
        reader.cache.forget("s").result()
        reader.engine.close()


@pytest.mark.parametrize("length", range(18, LIMIT + 1, 3))
def test_draft_tokens_are_not_verified_past_the_limit(length):
    driver = Driver(LongRope(), proposers=[draft_model(LongRope())], token_cost=0.01)
    turn = driver.run(range(length), 40)
    assert turn.tokens == cold(range(length), 40)
    assert turn.counts.accepted == turn.counts.proposed > 20


@pytest.mark.parametrize("limit", [15, 45])
def test_a_draft_model_follows_its_own_limit(limit):
    seen = []

    def script(kv):
        seen.append(kv)
        return next_token([token % LONG + LONG * (len(kv) > LIMIT) for token in kv])

    driver = Driver(LongRope(), proposers=[draft_model(LongRope(limit, script))], token_cost=0.01)
    for length in (8, 50, 8):
        assert driver.run(range(length), 60).tokens == cold(range(length), 60)
    assert {len(kv) > limit for kv in seen} == {False, True}
    assert all((token >= LONG) == (len(kv) > limit) for kv in seen for token in kv)


@pytest.mark.parametrize("length", range(20, LIMIT + 1))
def test_overlapped_steps_stop_at_the_limit_and_go_on_under_the_long_variant(length):
    driver = Driver(Overlapping())
    assert driver.run(range(length), 30).tokens == cold(range(length), 30)
    assert driver.runner.overlapped > 15
