"""Decides which messages of a path go into the prompt."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from warmchat.protocol.messages import STEP_SEPARATOR, Message, text_of

ERASED = "[This message was erased.]"
SYNTHETIC_ID = "system"  # the id of a system message that the server made and that no session stores


@dataclass(frozen=True, slots=True)
class Dialogue:
    """The messages of a prompt. An exchange is a user's messages and all that answers them, and is trimmed whole."""

    leading: list[Message]  # system messages that trimming keeps
    exchanges: list[list[Message]]  # never empty, though an exchange may be
    opening: str  # the text that the reply begins with

    # The rest is of all the path's messages, even those that a rule leaves out.
    exchange_of: dict[str, int] = field(default_factory=dict)  # by id, in the path's order
    summaries: dict[int, Message] = field(default_factory=dict)  # each by the index of the exchange after its own

    def messages_from(self, first_exchange: int) -> list[Message]:
        return list(itertools.chain.from_iterable(self.exchanges[first_exchange:]))


HistoryRule = Callable[[Sequence[Message], str | None], Dialogue]


def _split_exchanges(path: Sequence[Message]) -> list[list[Message]]:
    exchanges: list[list[Message]] = [[]]
    answered = False
    for message in path:
        if message["role"] == "user" and answered:
            # System messages just before a user message belong to that message's exchange.
            last, moved = exchanges[-1], []
            while last[-1]["role"] == "system":
                moved.append(last.pop())
            exchanges.append(moved[::-1])
            answered = False
        exchanges[-1].append(message)
        if message["role"] == "assistant":
            answered = True
    return exchanges


def _dialogue(leading: list[Message], split: list[list[Message]], kept: list[list[Message]], opening: str) -> Dialogue:
    """`kept` has what goes into the prompt of each exchange in `split`."""
    exchange_of = {message["id"]: index for index, exchange in enumerate(split) for message in exchange}
    summaries = {index: each for index, exchange in enumerate(split[:-1], 1) for each in exchange if "summary" in each}
    shown = [[{**each, "content": ERASED} if "erased" in each else each for each in exchange] for exchange in kept]
    return Dialogue(leading, cast(list[list[Message]], shown), opening, exchange_of, summaries)


def _is_dialogue(message: Message) -> bool:
    if message["role"] == "assistant":
        return bool(text_of(message) or message.get("tool_calls") or "erased" in message)
    return message["role"] != "system" or "inline" in message


def _as_written(path: Sequence[Message]) -> Sequence[Message]:
    """A turn's last reply holds the text of its earlier steps too. Give each step its own back."""
    written = list(path)
    for index, message in enumerate(path):
        if ends := message.get("steps"):
            text = text_of(message)
            written[index] = {**message, "content": text[ends[-1] :]}
            earlier = range(index - 1, -1, -1)
            steps = (at for at in earlier if (path[at]["role"], path[at]["turn"]) == ("assistant", message["turn"]))
            # The spans come first in the zip, or it would search the whole path for one more step.
            for (start, end), at in zip(reversed(list(itertools.pairwise([0, *ends]))), steps, strict=False):
                written[at] = {**path[at], "content": text[start:end].removesuffix(STEP_SEPARATOR)}
    return written


def without_old_reasoning(path: Sequence[Message]) -> list[Message]:
    """Only the replies since the user's last message keep theirs."""
    start = max((index for index, message in enumerate(path) if message["role"] == "user"), default=0)
    kept = [
        message.copy() if index < start and "reasoning" in message else message for index, message in enumerate(path)
    ]
    for message in kept[:start]:
        message.pop("reasoning", None)
    return kept


def system_message(text: str) -> Message:
    return Message(id=SYNTHETIC_ID, parent="", turn="", role="system", content=text)


def openai_history(path: Sequence[Message], system_prompt: str | None) -> Dialogue:
    """OpenAI's rule: every message stays where it is, and the reply is a new one."""
    leading = list(itertools.takewhile(lambda message: message["role"] == "system", path))
    rest = path[len(leading) :]
    if system_prompt is not None:
        synthetic = [text_of(each) for each in leading if each["id"] == SYNTHETIC_ID]
        leading = [system_message("\n\n".join([system_prompt, *synthetic]))]
        rest = [each for each in rest if each["role"] != "system"]
    exchanges = _split_exchanges(rest)
    return _dialogue(leading, exchanges, exchanges, "")


def continuing_history(path: Sequence[Message], system_prompt: str | None) -> Dialogue:
    """Anthropic's rule: as OpenAI's, but the reply continues a last message that is an assistant's text."""
    if path[-1]["role"] != "assistant" or "tool_calls" in path[-1]:
        return openai_history(path, system_prompt)
    return replace(openai_history(path[:-1], system_prompt), opening=text_of(path[-1]))


def native_history(path: Sequence[Message], system_prompt: str | None) -> Dialogue:
    """The native protocol's rule, before trimming. A path that ends in an assistant message continues that message."""
    opening, path = "", _as_written(path)
    if path and path[-1]["role"] == "assistant":
        path, opening = path[:-1], text_of(path[-1])
    *ended, newest = split = _split_exchanges(path)
    exchanges = [[message for message in exchange if not message.get("ephemeral")] for exchange in ended] + [newest]
    systems = [each for exchange in exchanges for each in exchange if each["role"] == "system" and "inline" not in each]
    if system_prompt is not None:
        systems = [system_message(system_prompt)]
    dialogue = [list(filter(_is_dialogue, exchange)) for exchange in exchanges]
    return _dialogue(systems[-1:], split, dialogue, opening)
