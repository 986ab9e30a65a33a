"""Prompts that begin alike and arrive together are computed once."""

import random

import pytest

from tests.support.engines import Driver
from tests.support.scripted import ScriptedRunner, cold

COMMON = list(range(100, 200))


@pytest.fixture
def driver():
    return Driver(ScriptedRunner())


@pytest.mark.parametrize("steps", [0, 2, 8])
def test_a_prompt_reuses_the_pages_of_a_running_sequence(driver, steps):
    first = driver.add([*COMMON, 1], 50, "first")
    for _ in range(steps):
        driver.step()
    others = [driver.add([*COMMON, number], 2, str(number)) for number in (2, 3)]
    while not all(turn.reason for turn in others):
        driver.step()
    assert not first.reason
    assert [(turn.cached, turn.tokens) for turn in others] == [(100, cold([*COMMON, n], 2)) for n in (2, 3)]
    driver.finish()
    assert (first.tokens, driver.cache.allocated) == (cold([*COMMON, 1], 50), 0)


def test_another_owner_waits_only_for_the_servers_own_tokens(driver):
    first = driver.add(COMMON, 1, "first", shared_length=16)
    other = driver.add(COMMON[:40], 1, "other", b"other", shared_length=16)
    while not other.reason:
        driver.step()
    assert (other.cached, other.tokens, first.reason) == (16, cold(COMMON[:40], 1), None)


def test_a_follower_is_not_held_up_by_the_length_of_its_leader(driver):
    driver.add([*COMMON, *[1] * 2000], 1, "paste")
    middling = driver.add([2] * 400, 1, "middling")
    question = driver.add([*COMMON, 3], 1, "question")
    for _ in range(6):
        driver.step()
    assert (question.cached, question.reason, middling.reason) == (100, "length", None)


@pytest.mark.parametrize("how", ["cancelled", "paused"])
def test_a_follower_goes_on_from_where_its_leader_stopped(driver, how):
    leader, follower = driver.add([*COMMON, 1], 5, "leader"), driver.add([*COMMON, 2], 5, "follower")
    driver.step()
    if how == "cancelled":
        leader.criterion.interrupt()
    else:
        leader.room = False
    driver.finish()
    assert (follower.cached, follower.tokens) == (32, cold([*COMMON, 2], 5))


def test_a_sequence_that_was_forgotten_shares_nothing(driver):
    driver.add([*COMMON, 1], 50, "forgotten")
    driver.step()
    driver.engine.forget("forgotten")
    assert driver.run([*COMMON, 2], 1, "other").cached == 0


@pytest.mark.parametrize("seed", range(5))
def test_bursts_of_conversations_in_a_small_pool_reuse_nearly_all_that_they_could(seed):
    rng, driver, turns, possible = random.Random(seed), Driver(ScriptedRunner(), tokens=256), [], 0
    driver.cache.add_tiers(2000, None, 0, 256)
    histories = [[] for _ in range(20)]
    for number in rng.sample([*range(20)] * 4, 80):
        history = histories[number]
        possible += len(history)
        history += [100 + number, *rng.choices(range(60), k=4 * rng.randint(2, 10) - 1)]
        count = rng.randint(1, 12)
        turns.append((list(history), count, driver.add(history, count, "")))
        for _ in range(rng.randint(0, 3)):
            driver.step()
    driver.finish()
    assert [turn.tokens for *_, turn in turns] == [cold(prompt, count) for prompt, count, _ in turns]
    assert sum(turn.cached for *_, turn in turns) >= 0.95 * possible
    assert driver.cache.allocated == 0
