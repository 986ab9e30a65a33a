"""Decides what a prompt leaves out to fit the context.

It gives way in large steps, and never takes back what an earlier reply on the path left out. So the prompt's prefix
stays the same for many turns, and the next one can be known, and prefilled, before it is needed.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from warmchat.prompt.history import Dialogue
from warmchat.prompt.summaries import summary_messages
from warmchat.protocol.messages import Message, Window

TRIM_STEPS = 3  # a step is about 1/TRIM_STEPS of the context
CLEARED = "[This result was removed to save space.]"

CountTokens = Callable[[Message], int]  # an estimate, with the template's own tokens


@dataclass(frozen=True, slots=True)
class Cut:
    first: int = 0  # the index of the first exchange that is kept
    cleared_until: str | None = None  # the tool results up to this one have given way to a placeholder


def latest_window(path: Sequence[Message], context: int) -> Message | None:
    """The latest reply that had to leave something out of a context of this size, apart from the path's own end."""
    return next((each for each in path[-2::-1] if "window" in each and each["window"]["context"] == context), None)


def with_cleared_results(messages: list[Message], until: str | None) -> list[Message]:
    if until is None:
        return messages
    end = next((index + 1 for index, message in enumerate(messages) if message["id"] == until), 0)
    cleared: list[Message] = [
        {**each, "content": CLEARED} if each["role"] == "tool" else each for each in messages[:end]
    ]
    return cleared + messages[end:]


class Trimmer:
    def __init__(
        self, dialogue: Dialogue, earlier: Message | None, context: int, count: CountTokens, *, uses_summaries: bool
    ) -> None:
        """`earlier` is from `latest_window`."""
        self._dialogue, self._context, self._count = dialogue, context, count
        self._summaries = dialogue.summaries if uses_summaries else {}
        self._newest, self._step = len(dialogue.exchanges) - 1, max(1, context // TRIM_STEPS)
        self._earlier = earlier if earlier and earlier["window"]["first"] in dialogue.exchange_of else None
        self.floor = Cut()  # what has been left out already
        if self._earlier:
            window = self._earlier["window"]
            self.floor = Cut(dialogue.exchange_of[window["first"]], window.get("cleared_until"))

    def summary_at(self, first: int) -> tuple[int, Message] | None:
        """The newest summary of what precedes an exchange, with the index of the exchange that follows it."""
        index = max((index for index in self._summaries if index <= first), default=None)
        return None if index is None else (index, self._summaries[index])

    def kept(self, cut: Cut) -> list[Message]:
        return with_cleared_results(self._dialogue.messages_from(cut.first), cut.cleared_until)

    def messages(self, cut: Cut) -> list[Message]:
        found = self.summary_at(cut.first)
        return [*self._dialogue.leading, *summary_messages(found[1]["summary"] if found else ""), *self.kept(cut)]

    def cuts(self, budget: int, *, from_floor: bool = True) -> Iterator[Cut]:
        """Those that may fit the budget, each leaving out more than the last. There is always one."""
        first, cleared_until = self.floor.first, self.floor.cleared_until
        starts = self._starts()
        for index in [first] * from_floor + self.later_starts(starts):
            if index < self._newest and starts[-1] - starts[index - first] <= budget:
                yield Cut(index, cleared_until)
        last = Cut(self._newest, cleared_until)
        clearing = list(self._clearing_steps(last))
        if from_floor or first < self._newest or not clearing:
            yield last
        yield from clearing

    def later_starts(self, starts: list[int] | None = None) -> list[int]:
        """The exchanges after the floor at which a prompt may begin: after each summary, and then step by step."""
        starts, first = starts or self._starts(), self.floor.first
        indices = sorted(index for index in self._summaries if index > first)
        base = indices[-1] if indices else first
        steps = [(start - starts[base - first]) // self._step for start in starts[base - first : -1]]
        return indices + [base + offset for offset in range(1, len(steps)) if steps[offset] > steps[offset - 1]]

    def dropped(self, cut: Cut) -> int:
        """How many messages it leaves out."""
        earlier = self._earlier.get("dropped", 0) if self._earlier else 0
        return earlier + sum(map(len, self._dialogue.exchanges[self.floor.first : cut.first]))

    def window(self, cut: Cut) -> Window | None:
        """What to record on the reply. None if nothing is left out."""
        cleared = sum(each["content"] is CLEARED for each in self.kept(cut))
        if not (self._earlier or cut.first or cleared):
            return None
        if self._earlier and cut.first == self.floor.first:
            first = self._earlier["window"]["first"]
        else:
            first = next(name for name, index in self._dialogue.exchange_of.items() if index == cut.first)
        window = Window(context=self._context, first=first)
        if found := self.summary_at(cut.first):
            window["summary"] = found[1]["id"]
        if cleared and cut.cleared_until:
            window["cleared"], window["cleared_until"] = cleared, cut.cleared_until
        return window

    def _starts(self) -> list[int]:
        """The tokens before each exchange from the floor on, and then their total."""
        before = list(itertools.accumulate(map(self._count, self.kept(self.floor)), initial=0))  # each message
        lengths = map(len, self._dialogue.exchanges[self.floor.first :])
        return [before[index] for index in itertools.accumulate(lengths, initial=0)]

    def _clearing_steps(self, cut: Cut) -> Iterator[Cut]:
        """Clear the newest exchange's tool results, a round at a time. Those that await a reply always stay."""
        messages, freed, until = self.kept(cut), 0, None
        last_call = max((index for index, each in enumerate(messages) if each["role"] == "assistant"), default=0)
        for message, following in itertools.pairwise(messages[: last_call + 1]):
            if message["role"] == "tool" and message["content"] is not CLEARED:
                freed, until = freed + self._count(message), message["id"]
                if freed >= self._step and following["role"] != "tool":
                    yield Cut(cut.first, until)
                    freed, until = 0, None
        if until:
            yield Cut(cut.first, until)
