"""The words with which a model is asked for a summary of old messages, and with which it is given one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from warmchat.prompt.history import Dialogue
from warmchat.protocol.messages import Message, text_of

REQUEST = (
    "The messages above will now be deleted, and only your notes will remain. Write the notes as a list of short "
    "lines. Start at my very first message, and list each fact that I told you about myself, my things and my plans, "
    "with its exact names, numbers and dates. Then list, very briefly, what was decided or found out, and what is "
    "still to do. Add nothing else."
)
HEADING = "Notes:\n"
INTRODUCTION = "These are your notes on the earlier part of our conversation:\n\n"
ACKNOWLEDGEMENT = "Understood. I will use these notes."

CONTEXT_SHARE, MOST_TOKENS = 6, 1536  # a summary has at most 1/CONTEXT_SHARE of the context
# Up to this share of its limit, a summary is added to and not written again, as a model drops facts when it copies.
EXTENDED_SHARE = 0.6
CHUNK_SHARE = 2  # each request reads at most 1/CHUNK_SHARE of the context
CUT_MARK = " […]"


@dataclass(frozen=True, slots=True)
class SummaryPlan:
    """What to summarise. Each chunk takes one request, which starts from the summary so far."""

    leading: list[Message]  # as the conversation's prompts have them, so that their KV is reused
    previous: str
    chunks: list[list[Message]]


def _message(role: str, text: str) -> Message:
    return Message(id="", parent="", turn="", role="user" if role == "user" else "assistant", content=text)


def summary_messages(summary: str) -> list[Message]:
    """It is no system message, as it repeats what users and tools have said, and clients can replace it."""
    return [_message("user", INTRODUCTION + summary), _message("assistant", ACKNOWLEDGEMENT)] if summary else []


def chunks_of(
    exchanges: Sequence[list[Message]], context: int, count: Callable[[Message], int]
) -> Iterator[list[Message]]:
    """A long exchange is split between its tool rounds, and each part begins with its question."""
    chunk: list[Message] = []
    size = 0
    for exchange in exchanges:
        roles = [message["role"] for message in exchange]
        starts = [index for index in range(1, len(roles)) if roles[index - 1 : index + 1] == ["tool", "assistant"]]
        question = exchange[: roles.index("assistant")] if "assistant" in roles else []
        for start, end in zip([0, *starts], [*starts, len(exchange)], strict=True):
            own = sum(map(count, exchange[start:end]))
            if chunk and size + own > context // CHUNK_SHARE:
                yield chunk
                chunk = question[:] if start else []
                size = sum(map(count, chunk))
            chunk, size = chunk + exchange[start:end], size + own
    if chunk:
        yield chunk


def token_limit(context: int) -> int:
    return max(1, min(context // CONTEXT_SHARE, MOST_TOKENS))


def request_path(plan: SummaryPlan, previous: str, chunk: list[Message], kept: str, longest: int) -> list[Message]:
    """For `request_history`. The reply begins with the `kept` notes, and no message has over `longest` characters."""

    def shortened(message: Message) -> Message:
        text = text_of(message)
        return message if len(text) <= longest else {**message, "content": text[:longest] + CUT_MARK}

    opening = _message("assistant", f"{HEADING}{kept}\n-" if kept else f"{HEADING}-")
    return [*plan.leading, *summary_messages(previous), *map(shortened, chunk), _message("user", REQUEST), opening]


def request_history(path: Sequence[Message], system_prompt: str | None) -> Dialogue:
    """The path has been through the conversation's own rule, so it is taken as it is."""
    return Dialogue([], [list(path[:-1])], text_of(path[-1]))


def tidied(kept: str, written: str, *, was_cut: bool) -> str:
    """Small models repeat themselves, and a line that was cut off may say something false."""
    lines = f"-{written}".splitlines()
    whole_lines = lines[:-1] if was_cut and len(lines) > 1 else lines
    new = dict.fromkeys(line.rstrip() for line in whole_lines if line.strip(" -"))
    return "\n".join(filter(None, [kept, *(line for line in new if line not in kept.splitlines())]))
