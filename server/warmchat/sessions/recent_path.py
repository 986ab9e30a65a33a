"""Shortens a path to the messages that its prompt can depend on."""

from collections.abc import Iterator

from warmchat.protocol.messages import Message, text_of

# Of the messages that were dropped with no summary, a new summary reads this many characters for each token of context.
UNSUMMARISED_CHARACTERS = 32


def recent_path(backwards: Iterator[Message], context: int | None, *, uses_summaries: bool) -> list[Message]:
    """`backwards` goes from the path's end to its root. The caller adds the system prompt, if that is older."""
    path, first = [next(backwards)], None
    for message in backwards:
        path.append(message)
        if first is None and "window" in message and message["window"]["context"] == context:
            first = message["window"]["first"]
        if message["id"] == first:
            break
    if uses_summaries and context:
        room = UNSUMMARISED_CHARACTERS * context
        for message in backwards:
            if "summary" in message:
                path.append(message)
                break
            if room > 0:
                path.append(message)
                room -= len(text_of(message)) + 1
    return path[::-1]
