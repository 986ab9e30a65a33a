"""A conversation's message tree, built by applying logged events. The server and the Python client both use it."""

from collections.abc import Iterable, Iterator, Sequence

from warmchat.protocol.codecs import Frame
from warmchat.protocol.messages import ROOT, CallPiece, Message, is_running, joined_pieces, text_of


class Transcript:
    """Messages are never mutated: an update replaces the dict, so callers can safely keep the old one."""

    def __init__(self, messages: Iterable[Message] = (), head: str = ROOT) -> None:
        self.head = head
        self.messages: dict[str, Message] = {}  # in the order added
        self.children: dict[str, list[str]] = {}
        for message in messages:
            self._put(message)

    @property
    def running(self) -> Message | None:
        """The reply being generated, with its text so far."""
        last = self.messages.get(self.head)
        return last if last and is_running(last) else None

    def path(self, end: str) -> list[Message]:
        """The messages from the root to `end`."""
        return list(self.backwards(end))[::-1]

    def backwards(self, end: str) -> Iterator[Message]:
        """The messages from `end` to the root."""
        while end != ROOT:
            message = self.messages[end]
            yield message
            end = message["parent"]

    def apply(self, event: Frame) -> None:
        if event["type"] == "delta":
            reply = self.messages[self.head]
            self.messages[self.head] = extended(
                reply, event["text"], event.get("reasoning", ""), event.get("calls", ())
            )
            return
        for message in messages_in(event):
            self._put(message)
            self.head = message["id"]

    def _put(self, message: Message) -> None:
        if message["id"] not in self.messages:
            self.children.setdefault(message["parent"], []).append(message["id"])
        self.messages[message["id"]] = message


def extended(reply: Message, text: str, reasoning: str, calls: Sequence[CallPiece] = ()) -> Message:
    longer: Message = {**reply, "content": text_of(reply) + text}
    if reasoning:
        longer["reasoning"] = reply.get("reasoning", "") + reasoning
    if calls:
        longer["partial_calls"] = joined_pieces([*reply.get("partial_calls", ()), *calls])
    return longer


def messages_in(event: Frame) -> list[Message]:
    """The messages that a logged event adds or replaces."""
    return [event["message"]] if "message" in event else event.get("messages", [])
