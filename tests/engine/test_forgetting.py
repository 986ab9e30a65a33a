"""Once a session is forgotten, no object holds its tokens, and nothing writes its pages again."""

import gc
import threading
import time
from concurrent.futures import wait

import pytest

from tests.support.engines import Replica
from tests.support.models import open_runner, save_tiny_model
from tests.support.pools import page_files
from tests.support.scripted import TOKEN_BYTES, ScriptedRunner, cold
from warmchat.cache.slots import SlotCache
from warmchat.cache.types import NO_SESSION, CacheKey
from warmchat.engine.beams import BeamSearch
from warmchat.engine.speculative.draft_model import DraftModel
from warmchat.engine.speculative.lookup import Lookup


class Secret:
    """Makes token ids that count their own instances, so a copy is noticed in whatever list or thread it is kept."""

    def __init__(self):
        alive = self._alive = set()

        class Token(int):
            def __del__(self):
                alive.discard(id(self))

        self._token = Token

    def __call__(self, length, first=100):
        tokens = [self._token(first + position % 50) for position in range(length)]
        self._alive.update(map(id, tokens))
        return tokens

    @property
    def is_held(self):
        for _ in range(3):
            if self._alive:
                time.sleep(0.02)  # a thread drops its job just after it has reported the result
            if self._alive:
                gc.collect()
        return bool(self._alive)


@pytest.fixture
def secret():
    return Secret()


@pytest.fixture
def start(tmp_path):
    replicas = []
    yield lambda *arguments, **options: replicas.append(Replica(tmp_path, *arguments, **options)) or replicas[-1]
    for replica in replicas:
        replica.engine.close()


@pytest.fixture
def assert_gone(secret, tmp_path):
    def assert_gone(replica):
        replica.finish()
        replica.flush()
        assert (secret.is_held, page_files(tmp_path)) == (False, [])

    return assert_gone


def drafting(runner):
    return DraftModel(runner, runner.open_cache(512 * TOKEN_BYTES), 512, 260, 0.01)


def test_branches_beams_typing_and_drafts_leave_nothing_in_any_tier(start, secret, assert_gone):
    lookup = Lookup()
    replica = start(proposers=[lookup, drafting(ScriptedRunner())])
    for branch in range(4):
        replica.run([*secret(10), *secret(40, 150 + branch)], 9)
    replica.run(secret(30), 5, search=BeamSearch(3, 1.0))
    replica.prefetch(secret(70), whole=True)
    replica.finish()
    replica.prefetch(secret(90, 110), purpose="spare")
    replica.step_until(replica.add(secret(60, 120), 50, is_background=True), 1)
    assert secret.is_held and replica.cache.tiers.host
    replica.forget()
    assert not secret.is_held and not lookup._texts
    assert_gone(replica)


@pytest.mark.parametrize("first", [NO_SESSION, "s"])
@pytest.mark.parametrize(("own", "resent"), [(14, 14), (14, 30), (30, 14), (2, 3), (3, 2)])
def test_requests_without_a_session_do_not_keep_its_text(start, secret, assert_gone, first, own, resent):
    replica = start()
    for session in sorted([NO_SESSION, "s"], key=lambda each: each != first):
        replica.run(secret(own if session else resent), 1, session=session)
        replica.flush()
    replica.forget()
    assert_gone(replica)


def test_the_system_prompt_other_sessions_and_unrelated_requests_stay_warm(start):
    replica, system = start(), list(range(10))
    prompts = {"s": [*system, *[20] * 9], "fork": [*system, *[20] * 6, 21], NO_SESSION: [*system, *[22] * 9]}
    for session, prompt in prompts.items():
        replica.run(prompt, 1, session=session, shared_length=10)
    replica.forget()
    cached = [replica.run([*prompt, 1], 1, session="new", shared_length=10).cached for prompt in prompts.values()]
    assert cached == [16, 17, 19]


@pytest.mark.parametrize("tokens", [0, 3])
def test_an_interrupted_reply_has_gone_when_the_future_is_done(start, secret, assert_gone, tokens):
    replica = start()
    turn = replica.add(secret(30), 50)
    replica.step_until(turn, tokens)
    turn.criterion.interrupt()
    replica.forget()
    assert turn.reason == "cancelled" and not secret.is_held
    assert_gone(replica)


@pytest.mark.parametrize(("session", "tokens"), [("s", 0), ("s", 2), (NO_SESSION, 2)])
@pytest.mark.parametrize("is_preempted", [False, True])
def test_a_reply_that_runs_on_is_right_and_caches_nothing(start, secret, assert_gone, session, tokens, is_preempted):
    replica = start(proposers=[drafting(ScriptedRunner())])
    replica.run(secret(20), 4)
    turn = replica.add(secret(30), 80, session=session)
    replica.step_until(turn, tokens)
    replica.forget()
    if is_preempted:
        replica.engine._core.scheduler.retry_smaller(32, replica.engine._core.scheduler.running)
    assert turn.reason is None
    assert_gone(replica)
    assert turn.tokens == cold(range(100, 130), 80)


def test_a_turn_that_follows_is_cached_again(start):
    replica = start()
    done = replica.engine.forget("s")
    replica.run(range(20), 1)
    assert done.result(30) is None and replica.run(range(21), 1).cached == 20


@pytest.mark.parametrize("work", ["export", "load", "search"])
def test_forgetting_waits_for_work_on_other_threads(start, secret, assert_gone, monkeypatch, work):
    monkeypatch.setattr("warmchat.cache.disk.finder.MAX_WAIT_SECONDS", 30)
    replica, began, go_on = start(host=100, tokens=32), threading.Event(), threading.Event()
    if work != "export":
        (other := start()).run(secret(24), 1)
        other.flush()
    owner, name = (replica.files, "find") if work == "search" else (replica.cache.memory, work)
    original = getattr(owner, name)

    def stall(*arguments):
        if threading.current_thread().name != "kv-disk":
            began.set()
            go_on.wait(30)
        return original(*arguments)

    setattr(owner, name, stall)
    turn = replica.add(secret(28), 1)
    while not began.wait(0.001):
        replica.step()
    turn.criterion.interrupt()
    done = replica.engine.forget("s")
    replica.step()
    try:
        assert wait([done], 0.1).not_done
    finally:
        go_on.set()
    done.result(30)
    if work != "export":
        other.forget()
    assert not secret.is_held
    assert_gone(replica)


def test_a_draft_model_that_has_failed_keeps_no_tokens(start, secret, assert_gone):
    small = ScriptedRunner()
    replica = start(proposers=[proposer := drafting(small)])
    replica.run(secret(20), 9)
    small.script = lambda tokens: 1 / 0
    replica.run(range(20), 9)
    replica.forget()
    assert_gone(replica)
    assert proposer._cache.allocated == 0


def test_closing_completes_a_forget_and_writes_none_of_its_pages(start, secret, tmp_path):
    replica = start()
    replica.run(secret(20), 1)
    done = replica.engine.forget("s")
    replica.engine.close()
    assert done.done() and replica.engine.forget("s").done()
    assert (secret.is_held, page_files(tmp_path)) == (False, [])


def test_a_forget_that_fails_says_so(start):
    replica = start()
    replica.cache.forget = lambda session: 1 / 0
    with pytest.raises(ZeroDivisionError):
        replica.forget()


def test_a_slot_in_use_is_freed_when_it_is_released(secret):
    lengths = {}
    cache = SlotCache(100, 0, lambda slot, length: lengths.update({slot: length}) or length, lambda *_: None)
    allocation = cache.acquire(secret(10), CacheKey(b"a", "s"))
    cache.forget("s").result()
    cache.release(allocation, secret(10))
    assert (secret.is_held, lengths) == (False, {0: 0})


def test_recurrent_states_go_with_their_pages(start, secret, assert_gone, tmp_path_factory):
    save_tiny_model(folder := tmp_path_factory.mktemp("model"), "qwen3_5_text")
    replica = start(open_runner(folder, "int8", threads=1), tokens=1024, states=24)
    replica.run(secret(70, 10), 1, boundaries=(32,))
    replica.run(secret(140, 10), 1, session=NO_SESSION, boundaries=(32, 96))
    replica.prefetch(secret(80, 10))
    replica.finish()
    running = replica.add(secret(200, 11), 3, boundaries=(32, 96, 160))
    assert replica.cache.saved_states.usage()[2].pages == 4
    replica.forget()
    assert_gone(replica)
    assert running.reason == "length" and [use.pages for use in replica.cache.saved_states.usage()] == [0, 0, 0]
