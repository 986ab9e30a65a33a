import itertools
import zlib
from collections import Counter

import numpy as np
import pytest

from tests.support.engines import Driver
from tests.support.scripted import TOKEN_BYTES, ScriptedRunner, babble
from warmchat.constraints.logits_processor import OptionsProcessor
from warmchat.engine.speculative.draft_model import DraftModel
from warmchat.engine.speculative.lookup import Lookup
from warmchat.protocol.options import Options

TEXT = list(range(100, 160))


def quote(tokens):
    return tokens[-1] + 1


class Chain(ScriptedRunner):
    """Real distributions over four tokens, which depend on the last two. With noise, it is a worse copy."""

    def __init__(self, noise_scale=0.0):
        super().__init__(vocabulary=4)
        self.noise_scale = noise_scale

    def logits(self, tokens):
        own, noise = np.random.default_rng(zlib.crc32(bytes(tokens[-2:]))).normal(size=(2, 4))
        return 1.5 * own + self.noise_scale * noise

    def score(self, row, tokens):
        row[:] = self.logits(tokens)


def drafting(runner, tokens=4096):
    return DraftModel(runner, runner.open_cache(tokens * TOKEN_BYTES), 4096, runner.vocabulary, 0.05)


def speculating(runner, proposer, token_cost=0.05, **others):
    return Driver(runner, proposers=[proposer], token_cost=token_cost, **others)


@pytest.fixture(params=["lookup", "draft"])
def proposer(request):
    return Lookup() if request.param == "lookup" else drafting(Chain(noise_scale=0.5))


def test_a_quotation_takes_few_steps():
    driver = speculating(ScriptedRunner(quote), Lookup())
    turn = driver.run([*TEXT, 100], 50)
    assert turn.tokens == TEXT[1:51] and len(driver.runner.batches) < 12
    assert turn.counts.accepted == turn.counts.proposed > 40


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0}, {"temperature": 0.7, "top_k": 3, "top_p": 0.9}])
def test_a_seed_gives_the_same_tokens_and_scores_with_speculation_on_or_off_in_a_batch(proposer, sampling):
    turns = []
    for driver in (Driver(Chain()), speculating(Chain(), proposer, tokens=200)):
        turns.append([driver.add([n % 4] * n, 60, str(n), seed=n, logprobs=2, **sampling) for n in range(1, 6)])
        driver.finish()
        assert driver.cache.allocated == 0
    assert [turn.choices for turn in turns[0]] == [turn.choices for turn in turns[1]]
    assert sum(turn.counts.accepted for turn in turns[1]) > 30


def test_penalties_give_the_same_tokens_and_scores_with_speculation_on_or_off(proposer):
    options = Options(repetition_penalty=1.5, frequency_penalty=0.05, min_tokens=40, logit_bias={"1": 0.5})
    logits_processor = OptionsProcessor(options, [0], [3], None, 4)
    plain, speculated, unprocessed = (
        driver.run([0], 60, ends=[3], temperature=0.5, logprobs=2, logits_processor=own)
        for driver, own in (
            (Driver(Chain()), logits_processor),
            (speculating(Chain(), proposer), logits_processor),
            (Driver(Chain()), None),
        )
    )
    assert plain.choices == speculated.choices != unprocessed.choices
    assert speculated.counts.accepted > 5 and len(speculated.tokens) > 40


def test_the_output_distribution_is_the_targets(proposer):
    driver, prompt, draws = speculating(Chain(), proposer), [0, 1, 2, 3, 0, 0, 2, 1, 1, 3, 3, 2, 2, 0], 3000
    turns = [driver.run(prompt, 4, temperature=1.0, seed=seed) for seed in range(draws)]
    accepted, proposed = (sum(getattr(turn.counts, name) for turn in turns) for name in ("accepted", "proposed"))
    assert draws / 10 < accepted < proposed * 0.9
    seen, cells = Counter(tuple(turn.tokens) for turn in turns), {}
    for reply in itertools.product(range(4), repeat=4):
        weights = [np.exp(driver.runner.logits([*prompt, *reply[:index]])) for index in range(4)]
        expected = draws * np.prod([row[token] / row.sum() for row, token in zip(weights, reply, strict=True)])
        cell = cells.setdefault(reply if expected >= 5 else "rare", [0, 0])
        cell[:] = cell[0] + seen[reply], cell[1] + expected
    chi_square = sum((count - expected) ** 2 / expected for count, expected in cells.values())
    assert chi_square < len(cells) + 3.5 * (2 * len(cells)) ** 0.5


def test_an_end_token_inside_an_accepted_block_ends_tokens_counts_and_cache_there():
    driver = speculating(ScriptedRunner(quote), Lookup())
    prompt = [*TEXT, *TEXT[:20]]
    turn = driver.add(prompt, 50)
    turn.criterion.end_tokens = {125}
    driver.finish()
    assert (turn.tokens, turn.reason, turn.counts.accepted) == (TEXT[20:26], "stop", 5)
    assert turn.counts.proposed > 5
    assert driver.run([*prompt, *TEXT[20:40]], 1).cached == len(prompt) + 5


@pytest.mark.parametrize("kind", ["lookup", "draft"])
def test_drafting_dies_down_when_it_is_wrong(kind):
    proposer = Lookup() if kind == "lookup" else drafting(ScriptedRunner(lambda tokens: 0))
    turn = speculating(ScriptedRunner(babble), proposer, token_cost=0.2).run([70, 71], 500)
    assert 0 < turn.counts.proposed < 125


def test_drafting_stops_under_load_and_when_it_is_switched_off():
    driver = speculating(ScriptedRunner(quote), Lookup(), token_cost=0.3)
    crowd = [driver.add([*TEXT[:4], 100], 150, str(number)) for number in range(16)]
    while not all(turn.tokens for turn in crowd):
        driver.step()
    driver.runner.batches.clear()
    driver.step()
    assert [count for _, count in driver.runner.batches[0]] == [1] * 16
    driver.finish()
    assert driver.run([*TEXT, 100], 50).counts.proposed > 0 == driver.run([*TEXT, 100], 50, drafts=0).counts.proposed


def test_the_draft_model_starts_on_no_reply_while_another_waits_for_its_first_token():
    small = ScriptedRunner(babble)
    driver = speculating(ScriptedRunner(babble), drafting(small))
    short, long = driver.add([70, 71], 200, "short"), driver.add([72, 73, 74] * 200, 5, "long")
    while not long.tokens:
        driver.step()
    assert len(short.tokens) > 2 and not small.batches
    driver.finish()
    assert short.counts.accepted > 0


def test_the_servers_own_tokens_are_never_looked_up():
    assert speculating(ScriptedRunner(quote), Lookup()).run([*TEXT, 100], 50, shared_length=60).counts.proposed == 0


def test_the_draft_model_keeps_a_warm_cache_which_a_deletion_empties():
    small = ScriptedRunner(babble)
    driver = speculating(ScriptedRunner(babble), drafting(small))
    first = driver.run(range(50), 40)
    assert first.counts.accepted == first.counts.proposed > 20
    for start in (85, 0):
        small.batches.clear()
        driver.run([*range(50), *first.tokens, 1], 10)
        assert start <= small.batches[0][0][0] <= start * 1.1
        driver.engine.forget("s")


def test_a_draft_model_that_fails_or_is_short_of_memory_fails_no_turn():
    expected = Driver(ScriptedRunner()).run(range(10), 40).tokens
    for proposer in (drafting(ScriptedRunner(lambda tokens: 1 / 0)), drafting(ScriptedRunner(), tokens=32)):
        assert speculating(ScriptedRunner(), proposer).run(range(10), 40).tokens == expected
