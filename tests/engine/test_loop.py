import random
import threading
import time

import pytest

from tests.support.engines import Driver
from tests.support.scripted import ScriptedRunner, cold
from warmchat.runners.interface import DeviceLost, OutOfMemory


@pytest.fixture
def driver():
    return Driver(ScriptedRunner())


def test_a_follow_up_computes_only_the_new_suffix(driver):
    first = driver.run(range(20), 5)
    driver.runner.batches.clear()
    prompt = [*range(20), *first.tokens, 1, 2, 3]
    second = driver.run(prompt, 2)
    assert driver.runner.batches == [[(24, 4)], [(28, 1)]]
    assert (second.cached, second.tokens) == (24, cold(prompt, 2))


def test_a_long_paste_is_prefilled_in_short_steps_that_each_give_others_a_token(driver):
    decoding = driver.add([1], 500, "decoding")
    driver.step()
    paste = driver.add([2] * 200, 1, "paste")
    while not paste.reason:
        before = len(decoding.tokens)
        driver.step()
        assert len(decoding.tokens) == before + 1
        assert sum(count for _, count in driver.runner.batches[-1]) <= 1 + driver.runner.shared_step_tokens
    assert paste.progress[:2] == [(8, 200), (16, 200)]


def test_a_short_question_overtakes_a_long_paste(driver):
    driver.add([2] * 2000, 1, "paste")
    driver.step()
    question = driver.add([3] * 10, 1, "question")
    driver.step()
    assert question.reason == "length"


def test_a_stream_of_short_questions_cannot_starve_a_long_paste(driver):
    paste = driver.add([2] * 200, 1, "paste")
    for number in range(60):
        driver.add([number + 3] * 32, 1, str(number))
        driver.step()
    assert paste.reason == "length"


@pytest.mark.parametrize(("steps", "cached", "tokens"), [(0, 0, 0), (2, 64, 0), (6, 102, 3)])
def test_a_cancel_runs_no_further_step_and_leaves_the_cache_good(driver, steps, cached, tokens):
    turn = driver.add(range(100), 50)
    for _ in range(steps):
        driver.step()
    turn.criterion.interrupt()
    driver.finish()
    assert (turn.reason, len(turn.tokens), len(driver.runner.batches)) == ("cancelled", tokens, steps)
    prompt = [*range(100), *turn.tokens, 7]
    following = driver.run(prompt, 3)
    assert (following.cached, following.tokens) == (cached, cold(prompt, 3))


def test_a_queued_turn_can_be_cancelled():
    driver = Driver(ScriptedRunner(), tokens=40)
    driver.add([1] * 30, 10, "first")
    queued = driver.add([2] * 30, 10, "second")
    driver.step()
    queued.criterion.interrupt()
    driver.step()
    assert (queued.was_queued, queued.reason, queued.tokens) == (True, "cancelled", [])


def test_interrupting_a_turn_that_has_ended_does_not_touch_the_next(driver):
    driver.run([1], 2).criterion.interrupt()
    assert driver.run([1, 2], 5).reason == "length"


@pytest.mark.parametrize("seed", range(10))
def test_when_the_pool_is_full_turns_wait_or_are_preempted_and_none_fails(seed):
    rng, driver, turns = random.Random(seed), Driver(ScriptedRunner(), tokens=64), []
    for number in range(25):
        prompt, count = rng.choices(range(2), k=rng.randint(1, 30)), rng.randint(1, 34)
        turns.append((prompt, count, driver.add(prompt, count, str(number), rng.choice([b"a", b"b", b"c"]))))
        for _ in range(rng.randint(0, 4)):
            driver.step()
    driver.finish()
    assert any(turn.was_queued and turn.tokens for *_, turn in turns)
    assert [turn.tokens for *_, turn in turns] == [cold(prompt, count) for prompt, count, _ in turns]
    assert driver.cache.allocated == 0


def test_a_sequence_that_could_never_fit_is_refused():
    with pytest.raises(ValueError, match="cannot fit"):
        Driver(ScriptedRunner(), tokens=8).add([1] * 6, 4)


def test_one_owners_flood_does_not_keep_another_waiting(driver):
    flood = [driver.add([number] * 20, 100, str(number), b"flood") for number in range(60)]
    for _ in range(5):
        driver.step()
    guest = driver.add([99] * 20, 3, "guest", b"guest")
    for _ in range(10):
        driver.step()
    assert guest.reason == "length"
    assert not any(turn.reason for turn in flood)


def test_a_sequence_whose_listener_has_no_room_pauses_alone(driver):
    paused, other = driver.add([1], 5, "paused"), driver.add([2], 5, "other")
    paused.room = False
    driver.finish()
    assert (paused.tokens, other.reason) == ([], "length")
    paused.room = True
    driver.finish()
    assert paused.tokens == cold([1], 5)


def test_an_isolated_sequence_runs_alone_until_its_next_token(driver):
    driver.add([1], 9, "other")
    driver.add([2] * 40, 9, "isolated", run_alone=True)
    driver.finish()
    assert driver.runner.batches[:3] == [[(0, 32)], [(32, 8)], [(0, 1), (40, 1)]]


def test_a_failed_step_ends_its_own_turns_only():
    driver = Driver(ScriptedRunner(lambda tokens: 1 // (tokens[-1] - 13)), tokens=32)
    failing, waiting = driver.add([13] * 20, 5, "failing"), driver.add([14] * 20, 5, "waiting")
    driver.finish()
    assert (failing.reason, waiting.reason) == ("error", "length")
    assert driver.run([13] * 19 + [14], 1).cached == 0


def test_two_owners_whose_restores_do_not_fit_together_both_finish():
    driver = Driver(ScriptedRunner(), tokens=64)
    driver.cache.add_tiers(100, None, 0, 64)
    for number in (1, 2, 3):
        driver.run([number] * 45, 1, str(number), bytes([number]))
    turns = [driver.add([number] * 45, 3, str(number), bytes([number])) for number in (1, 2)]
    driver.finish()
    assert [(turn.cached, turn.tokens) for turn in turns] == [(44, cold([number] * 45, 3)) for number in (1, 2)]


def test_restored_pages_that_are_evicted_before_their_turn_runs_are_restored_again():
    driver, loaded = Driver(ScriptedRunner(), tokens=64, max_running=1), threading.Event()
    driver.cache.add_tiers(100, None, 0, 64)
    driver.run([1] * 41, 1, "returning")
    driver.run([2] * 64, 1, "evicting")
    load, driver.cache.memory.load = driver.cache.memory.load, lambda *page: loaded.wait() and load(*page)
    returning, other = driver.add([1] * 41, 1, "returning"), driver.add([3] * 8, 56, "other")
    driver.step()
    loaded.set()
    driver.finish()
    assert (returning.cached, returning.tokens, other.tokens) == (40, cold([1] * 41, 1), cold([3] * 8, 56))


def test_a_turn_waits_for_a_slow_restore_of_a_prefetch_and_is_not_preempted():
    driver, loaded = Driver(ScriptedRunner(), tokens=64), threading.Event()
    driver.cache.add_tiers(100, None, 0, 64)
    driver.run([1] * 45, 1, "cold")
    driver.run([2] * 64, 1, "other")
    load, driver.cache.memory.load = driver.cache.memory.load, lambda *page: loaded.wait() and load(*page)
    turn = driver.add([3] * 8, 30)
    driver.step()
    driver.prefetch([1] * 45, "cold", "background")
    for _ in range(40):
        driver.step()
    loaded.set()
    assert 0 < len(turn.tokens) < 30
    driver.finish()
    assert (turn.was_queued, turn.tokens) == (False, cold([3] * 8, 30))


def test_a_lost_device_makes_the_engine_unhealthy():
    def lose(tokens):
        raise DeviceLost("an illegal memory access")

    driver = Driver(ScriptedRunner(lose))
    driver.engine.start()
    assert driver.engine.healthy
    turn = driver.add([1], 1)
    while not turn.reason:
        time.sleep(0.001)
    assert (turn.reason, driver.engine.healthy) == ("error", False)
    driver.engine.close()


class ShortOfMemory(ScriptedRunner):
    max_batch_tokens = 5

    def submit(self, batch):
        if sum(len(segment.tokens) for segment in batch) > self.max_batch_tokens:
            raise OutOfMemory("no room")
        return super().submit(batch)


def test_running_out_of_memory_shrinks_the_steps_for_a_while_and_fails_no_turn():
    driver = Driver(ShortOfMemory())
    turns = [driver.add([number] * 30, 20, str(number)) for number in range(8)]
    driver.finish()
    assert [turn.tokens for turn in turns] == [cold([number] * 30, 20) for number in range(8)]
    driver.runner.max_batch_tokens = 32
    driver.run([1], 900)
    driver.run([99] * 64, 1)
    assert driver.runner.batches[-1] == [(32, 32)]


def test_a_step_of_one_token_that_cannot_fit_fails_only_its_turn():
    driver = Driver(ShortOfMemory())
    driver.runner.max_batch_tokens = 0
    assert driver.run(range(30), 5).reason == "error"
    driver.runner.max_batch_tokens = 32
    assert driver.run(range(30), 5).tokens == cold(range(30), 5)


def test_a_failure_of_the_cache_ends_its_turns_and_the_engine_goes_on(driver):
    driver.run(range(10), 1)
    copy_page, driver.cache.memory.copy = driver.cache.memory.copy, lambda *_: 1 / 0
    assert driver.run([0, 1, 2, 3, 4, 5, 77], 1).reason == "error"
    driver.cache.memory.copy = copy_page
    following = driver.run(range(10), 3)
    assert (following.cached, following.tokens, driver.cache.allocated) == (0, cold(range(10), 3), 0)


def test_a_back_pressured_turn_is_preempted_for_another():
    driver = Driver(ScriptedRunner(), tokens=64)
    stalled = driver.add(range(40), 10, "a", b"one")
    while not stalled.tokens:
        driver.step()
    stalled.room = False
    assert driver.run(range(1, 41), 10, "b", b"other").tokens == cold(range(1, 41), 10)
    stalled.room = True
    driver.finish()
    assert stalled.tokens == cold(range(40), 10)
