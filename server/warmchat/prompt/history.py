"""Which messages of a path the model reads."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from warmchat.protocol.messages import Message, text_of

OURS = "system"  # the id of a system message that is in no conversation


@dataclass(frozen=True, slots=True)
class Dialogue:
    leading: list[Message]  # system messages that trimming keeps
    exchanges: list[list[Message]]  # never empty, though an exchange may be
    opening: str  # the text that the reply begins with

    def messages(self, first_exchange: int) -> list[Message]:
        kept = [message for exchange in self.exchanges[first_exchange:] for message in exchange]
        return [*self.leading, *kept]


HistoryRule = Callable[[Sequence[Message], str | None], Dialogue]


def _split(path: Sequence[Message]) -> list[list[Message]]:
    exchanges: list[list[Message]] = [[]]
    answered = False
    for message in path:
        if message["role"] == "user" and answered:
            # System messages sent just before a question go with the question.
            last, moved = exchanges[-1], []
            while last[-1]["role"] == "system":
                moved.append(last.pop())
            exchanges.append(moved[::-1])
            answered = False
        exchanges[-1].append(message)
        answered |= message["role"] == "assistant"
    return exchanges


def _is_spoken(message: Message) -> bool:
    if message["role"] == "assistant":
        return bool(text_of(message) or message.get("tool_calls"))
    return message["role"] != "system"


def system_message(text: str) -> Message:
    return Message(id=OURS, parent="", turn="", role="system", content=text)


def openai_history(path: Sequence[Message], system_prompt: str | None) -> Dialogue:
    """OpenAI's rule: every message stays where it is, and the reply is a new one."""
    leading = list(itertools.takewhile(lambda message: message["role"] == "system", path))
    rest = path[len(leading) :]
    if system_prompt is not None:
        ours = [text_of(each) for each in leading if each["id"] == OURS]
        leading = [system_message("\n\n".join([system_prompt, *ours]))]
        rest = [each for each in rest if each["role"] != "system"]
    return Dialogue(leading, _split(rest), "")


def native_history(path: Sequence[Message], system_prompt: str | None) -> Dialogue:
    """Apply the protocol's prompt rules, short of trimming. A path that ends in an assistant message is continued."""
    opening = ""
    if path and path[-1]["role"] == "assistant":
        path, opening = path[:-1], text_of(path[-1])
    *ended, newest = _split(path)
    exchanges = [[message for message in exchange if not message.get("ephemeral")] for exchange in ended] + [newest]
    systems = [message for exchange in exchanges for message in exchange if message["role"] == "system"]
    if system_prompt is not None:
        systems = [system_message(system_prompt)]
    spoken = [list(filter(_is_spoken, exchange)) for exchange in exchanges]
    return Dialogue(systems[-1:], spoken, opening)
