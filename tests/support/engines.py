"""Drives an engine by hand, one step at a time."""

import time

from tests.support.scripted import ScriptedRunner
from warmchat.cache.disk.files import PageFiles
from warmchat.cache.types import CacheKey
from warmchat.engine.costs import TokenCost
from warmchat.engine.loop import Engine
from warmchat.engine.prefetch import Prefetch
from warmchat.engine.sequence import EngineRequest
from warmchat.engine.stopping import StoppingCriterion
from warmchat.sampling.params import SamplingParams


class Recorder:
    """A listener that keeps all that the engine reports of one sequence."""

    def __init__(self, max_tokens, ends=()):
        self.criterion = StoppingCriterion(max_tokens, ends)
        self.prompt_choices = {}
        self.choices, self.progress, self.times = [], [], []
        self.room, self.was_queued = True, False
        self.reason = self.cached = None

    @property
    def tokens(self):
        return [choice.token for choice in self.choices]

    def has_room(self):
        return self.room

    def on_queued(self):
        self.was_queued = True

    def on_prefill(self, done, total):
        self.progress.append((done, total))

    def on_prompt_token(self, position, choice):
        assert position not in self.prompt_choices, "a prompt token was scored twice"
        self.prompt_choices[position] = choice

    def on_token(self, choice):
        self.choices.append(choice)
        self.times.append(time.perf_counter())
        return False

    def on_end(self, reason, counts, error):
        assert self.reason is None, "a sequence ended twice"
        self.reason, self.cached, self.counts = reason, counts.cached or 0, counts


class Driver:
    def __init__(self, runner, tokens=4096, proposers=(), token_cost=1.0, states=4, max_running=64):
        self.runner = runner
        self.cache = runner.open_cache(tokens * runner.token_bytes + states * runner.state_bytes)
        costs = TokenCost(costs=(1.0, 1.0 + token_cost))
        self.engine = Engine(runner, self.cache, proposers=proposers, token_cost=costs, max_running=max_running)
        self.step = self.engine.step

    def add(self, prompt, max_tokens, session="s", owner=b"me", drafts=15, ends=(), **options):
        """`options` are fields of `SamplingParams` or of `EngineRequest`."""
        recorder = Recorder(max_tokens, ends)
        sampling = SamplingParams(**{name: options.pop(name) for name in SamplingParams.__slots__ if name in options})
        request = EngineRequest(
            list(prompt),
            owner,
            session,
            sampling,
            recorder.criterion,
            recorder,
            max_draft_tokens=drafts,
            **options,
        )
        self.engine.add(request)
        return recorder

    def finish(self):
        """Step until there is no work left, and wait for any restores and images."""
        for _ in range(100_000):
            if not self.step():
                core = self.engine._core
                is_encoding = any(each.request.placeholders for each in core.scheduler.running)
                if not (
                    core.scheduler.restoring or core.prefetcher.prefetches or self.cache.is_restoring or is_encoding
                ):
                    return
                time.sleep(0.001)
        raise AssertionError("the engine never became idle")

    def prefetch(self, tokens, session="s", purpose="unsent", whole=False, owner=b"me", **key):
        self.engine.prefetch(Prefetch(list(tokens), CacheKey(owner, session, purpose=purpose, **key), whole))

    def run(self, *arguments, **options):
        recorder = self.add(*arguments, **options)
        self.finish()
        return recorder


class Replica(Driver):
    """With host and disk tiers."""

    def __init__(self, folder, runner=None, host=8, tokens=128, **options):
        super().__init__(runner or ScriptedRunner(), tokens, token_cost=0.01, **options)
        memory = self.cache.memory
        self.files = PageFiles(folder, memory.layout, memory.page_bytes)
        self.cache.add_tiers(host, self.files, 1000, tokens)
        if states := self.cache.saved_states:
            states.add_tiers(host, PageFiles(folder, states.memory.layout, states.memory.page_bytes), 100)

    def forget(self, session="s"):
        done = self.engine.forget(session)
        self.step()
        done.result(30)

    def step_until(self, turn, tokens):
        while len(turn.tokens) < tokens and not turn.reason:
            self.step()

    def flush(self):
        self.forget("nobody")
