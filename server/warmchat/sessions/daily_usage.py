"""Counts each identity's tokens by day, and holds it to an assistant's `tokens_per_day`."""

import logging
from datetime import UTC, datetime, time, timedelta

from warmchat.assistant_file import Assistant
from warmchat.protocol.errors import Refusal
from warmchat.serving.usage import TokenUsage
from warmchat.store.interface import DayUsage, Store, StoreUnavailable

log = logging.getLogger(__name__)


async def count_usage(store: Store, owner: str, usage: TokenUsage) -> None:
    """It is not tried again, as a write that fails may yet have been made."""
    today = datetime.now(UTC).date().isoformat()
    try:
        await store.add_usage(owner, DayUsage(today, usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens))
    except StoreUnavailable as error:
        log.warning("A reply's tokens were not counted: %s", error)


async def check_allowance(store: Store, owner: str, assistant: Assistant | None) -> None:
    if not (assistant and assistant.tokens_per_day):
        return
    today = datetime.now(UTC).date()
    used = sum(day.prompt_tokens + day.completion_tokens for day in await store.usage(owner, today.isoformat()))
    if used >= assistant.tokens_per_day:
        midnight = datetime.combine(today + timedelta(days=1), time(), UTC)
        text = (
            f"you have used today's {assistant.tokens_per_day} tokens, and can go on at {midnight:%Y-%m-%d %H:%M} UTC"
        )
        raise Refusal("rate_limited", text, retry_at=int(midnight.timestamp()))
