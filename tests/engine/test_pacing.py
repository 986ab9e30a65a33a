"""A step is bounded in time, and nothing is closed under one."""

import threading

from tests.support.engines import Driver
from tests.support.scripted import ScriptedRunner, babble, cold
from warmchat.engine import core
from warmchat.engine.loop import Engine


def test_a_prefill_is_cut_into_steps_of_about_the_time_allowed(monkeypatch):
    runner = ScriptedRunner()
    runner.step_tokens = 256
    driver = Driver(runner)
    driver.engine = Engine(runner, driver.cache, step_seconds=1.0)
    monkeypatch.setattr(
        core.time, "monotonic", lambda: sum(count / 32 for batch in runner.batches for _, count in batch)
    )
    recorder = driver.add(range(200), 1)
    while driver.engine.step():
        pass
    assert [batch[0][1] for batch in runner.batches] == [64, 32, 32, 32, 32, 8]
    assert recorder.tokens == cold(range(200), 1)


def test_the_cache_is_not_closed_under_a_step(monkeypatch, caplog):
    in_step, go_on, closed = threading.Event(), threading.Event(), []

    def stand_still(tokens):
        in_step.set()
        go_on.wait()
        return babble(tokens)

    driver = Driver(ScriptedRunner(stand_still))
    monkeypatch.setattr(driver.cache, "close", lambda: closed.append(True))
    driver.add([1, 2], 1)
    driver.engine.start()
    in_step.wait()
    driver.engine.close(timeout=0.01)
    go_on.set()
    assert (closed, "has not ended" in caplog.text) == ([], True)
