from concurrent.futures import wait

import pytest

from tests.support.engines import Driver
from tests.support.scripted import ScriptedRunner, cold


@pytest.fixture
def driver():
    return Driver(ScriptedRunner(), token_cost=0.1)


def test_a_prompt_that_was_prefetched_whole_has_its_first_token_with_no_forward_pass(driver):
    driver.prefetch(range(30), whole=True)
    driver.finish()
    steps, turn = len(driver.runner.batches), driver.add(range(30), 3)
    driver.step()
    assert (len(turn.tokens), len(driver.runner.batches)) == (1, steps)
    driver.finish()
    assert (turn.tokens, turn.cached, driver.runner.batches[steps:]) == (cold(range(30), 3), 30, [[(30, 1)], [(31, 1)]])


@pytest.mark.parametrize("sent", [range(29), range(31), [*range(10), 99]])
def test_a_changed_prompt_reuses_what_it_shares_and_never_the_logits(driver, sent):
    driver.prefetch(range(30), whole=True)
    driver.finish()
    turn = driver.run(sent, 3)
    assert (turn.tokens, turn.cached) == (cold(sent, 3), len(sent) - 1)


def test_another_session_gets_nothing_from_what_is_typed(driver):
    driver.prefetch(range(30), whole=True)
    driver.finish()
    assert driver.run(range(30), 1, "other").cached == 0


def test_a_prefetch_comes_in_small_chunks_and_yields_to_a_prompt(driver):
    driver.prefetch(range(100))
    driver.step()
    driver.add([7] * 64, 1, "turn")
    driver.finish()
    assert driver.runner.batches[:4] == [[(0, 4)], [(0, 32)], [(32, 32)], [(4, 4)]]


def test_beside_a_running_reply_a_prefetch_gets_a_small_share(driver):
    driver.prefetch([2] * 1000)
    decoding = driver.add([1], 200, "decoding")
    while not decoding.reason:
        driver.step()
    prefetched = sum(count for batch in driver.runner.batches for _, count in batch[1:])
    assert len(driver.runner.batches) == 200 and 0.02 < prefetched * 0.1 / 200 <= 0.04


def test_a_prefetch_never_takes_a_running_turns_memory():
    driver = Driver(ScriptedRunner(), tokens=64, token_cost=0.01)
    decoding = driver.add([1] * 20, 44, "decoding")
    for number in range(60):
        driver.prefetch([number] * 30, str(number))
        driver.step()
    driver.finish()
    assert (decoding.tokens, decoding.was_queued, driver.cache.allocated) == (cold([1] * 20, 44), False, 0)
    assert sum(batch[0][1] for batch in driver.runner.batches[:44]) == 20 + 43


def test_a_prefetch_goes_on_when_its_restore_finishes_in_mid_step():
    driver = Driver(ScriptedRunner(), tokens=16)
    driver.cache.add_tiers(100, None, 0, 16)
    driver.run(range(10), 1)
    driver.run([77] * 16, 1, "other")
    restore = driver.cache.restore
    driver.cache.restore = lambda *wanted: list(wait(restore(*wanted)).done)
    driver.prefetch(range(15), whole=True)
    driver.finish()
    assert driver.run(range(15), 1).cached == 15


def test_more_prefetches_than_memory_come_to_an_end():
    driver = Driver(ScriptedRunner(), tokens=64)
    for number in range(20):
        driver.prefetch([number] * 50, str(number))
    driver.finish()
    assert sum(count for batch in driver.runner.batches for _, count in batch) <= 20 * 50
