"""Drives an engine by hand, one step at a time."""

from warmchat.engine.loop import Engine
from warmchat.engine.sampling import Sampling
from warmchat.engine.sequence import Sequence
from warmchat.engine.stopping import StoppingCriterion


class Recorder:
    def __init__(self, max_tokens):
        self.criterion = StoppingCriterion(max_tokens)
        self.choices, self.progress, self.ends = [], [], []
        self.room, self.was_queued = True, False
        self.reason = self.cached = None

    @property
    def tokens(self):
        return [choice.token for choice in self.choices]

    def has_room(self):
        return self.room

    def on_queued(self):
        self.was_queued = True

    def on_reading(self, done, total):
        self.progress.append((done, total))

    def on_token(self, choice):
        self.choices.append(choice)
        return False

    def on_end(self, reason, cached_tokens, error):
        assert self.reason is None, "a sequence ended twice"
        self.reason, self.cached = reason, cached_tokens


class Driver:
    def __init__(self, runner, tokens=4096):
        self.runner = runner
        self.cache = runner.open_cache(tokens * runner.token_bytes + 4 * getattr(runner, "state_bytes", 0))
        self.engine = Engine(runner, self.cache)
        self.step = self.engine.step

    def add(self, prompt, max_tokens, session="s", owner=b"me", alone=False, **sampling):
        recorder = Recorder(max_tokens)
        sequence = Sequence(
            list(prompt), len(prompt), owner, session, Sampling(**sampling), recorder.criterion, recorder, alone
        )
        self.engine.add(sequence)
        return recorder

    def finish(self):
        for _ in range(100_000):
            if not self.step():
                return
        raise AssertionError("the engine never came to rest")

    def run(self, *arguments, **options):
        recorder = self.add(*arguments, **options)
        self.finish()
        return recorder
