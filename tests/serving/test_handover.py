"""The pace at which replies' updates leave the engine's thread."""

from types import SimpleNamespace

import pytest

from warmchat.serving import handover
from warmchat.serving.handover import UpdateBatcher


class Replies:
    """Each gets a token from every step, on a clock that only steps move."""

    def __init__(self, monkeypatch, count):
        self.now, self.updates = 1.0, [[] for _ in range(count)]
        monkeypatch.setattr(handover, "time", SimpleNamespace(monotonic=lambda: self.now))
        loop = SimpleNamespace(is_closed=lambda: False, call_soon_threadsafe=lambda work, batch: work(batch))
        self.batcher = UpdateBatcher(loop)
        self.receivers = [lambda update, own=own: own.append(update.tokens) for own in self.updates]

    def step(self, token, idle=False):
        self.now += 0.011
        for receiver in self.receivers:
            self.batcher.pending(receiver).tokens.append(token)
        self.batcher.after_step(idle)


@pytest.mark.parametrize(("count", "size"), [(1, 3), (50, 3), (128, 6), (256, 12), (1000, 12)])
def test_the_more_replies_are_running_the_more_tokens_each_update_carries(monkeypatch, count, size):
    replies = Replies(monkeypatch, count)
    for token in range(40):
        replies.step(token, idle=token == 39)
    for updates in replies.updates:
        assert sum(updates, []) == list(range(40))  # noqa: RUF017
        assert {len(tokens) for tokens in updates[1:-1]} == {size}


def test_a_reply_that_begins_or_ends_leaves_at_once_and_by_itself(monkeypatch):
    replies = Replies(monkeypatch, 3)
    replies.step(0)
    replies.batcher.hurry(replies.receivers[1])
    replies.step(1)
    assert replies.updates == [[[0]], [[0], [1]], [[0]]]
