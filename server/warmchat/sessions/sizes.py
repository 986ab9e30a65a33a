"""What messages count for under `--max-session`."""

from collections.abc import Sequence
from functools import partial

from warmchat.protocol.json_parts import json_parts
from warmchat.protocol.messages import Message
from warmchat.workers import Workers


def size_of(messages: Sequence[Message]) -> int:
    """Their bytes as they are stored."""
    return sum(len(part.encode()) for message in messages for part in json_parts(message))


async def measured_size(workers: Workers, owner: str, messages: Sequence[Message]) -> int:
    return await workers.run_if_large(owner, messages, partial(size_of, messages))
