"""Has an outside engine read prompts that are likely to be sent."""

from collections.abc import Callable
from contextlib import suppress

from warmchat.engine.head_start import HeadStart
from warmchat.engine.prefetch import MAX_HEAD_STARTS, MAX_PREFETCHES, Prefetch
from warmchat.engine.sequence import EngineRequest
from warmchat.serving.outside.dialect import Call
from warmchat.serving.outside.link import Failed, Unavailable
from warmchat.serving.outside.pool import EnginePool
from warmchat.serving.outside.slots import Conversation, as_tokens


class OutsidePrefetcher:
    def __init__(self, pool: EnginePool, add: Callable[[EngineRequest], None]) -> None:
        self._pool, self._add = pool, add
        self.waiting: dict[str, Prefetch] = {}  # the latest of each session, in the order of their turns
        self.head_starts: dict[str, HeadStart] = {}

    def put(self, prefetch: Prefetch) -> None:
        self.head_starts.pop(session := prefetch.cache_key.session, None)
        self.waiting[session] = prefetch
        if len(self.waiting) > MAX_PREFETCHES:
            del self.waiting[next(iter(self.waiting))]

    def drop(self, session: str) -> None:
        self.waiting.pop(session, None)
        self.head_starts.pop(session, None)

    async def run(self) -> None:
        """Until none is left. Cancelling it loses only the call under way."""
        while self.waiting:
            session, prefetch = next(iter(self.waiting.items()))
            is_done, has_failed = True, True
            with suppress(Unavailable, Failed):
                is_done, has_failed = await self._read_more(prefetch), False
            if latest := self.waiting.pop(session, None):
                if latest is not prefetch or not is_done:
                    self.waiting[session] = latest
                elif prefetch.reply and not (has_failed or self.waiting):
                    self._begin_reply(prefetch.reply, prefetch)

    async def _read_more(self, prefetch: Prefetch) -> bool:
        """Returns whether the engine now has all of it."""
        key, tokens = prefetch.cache_key, prefetch.tokens
        conversation = Conversation(key.salt, key.session, as_tokens(tokens))
        async with self._pool.choose(conversation).seat(conversation, lambda: None) as (dialect, slot):
            known = slot.known_length(conversation)
            end = min(len(tokens), known + (dialect.prefetch_chunk or len(tokens)))
            is_done = end == len(tokens)
            if known < end and not (
                is_done and prefetch.reply and len(self.waiting) == 1
            ):  # the reply's own call reads the rest
                cached = await dialect.cached_for(Call(tokens[:end], key.salt), slot)
                slot.tokens = conversation.tokens[:end]
                return is_done or cached < known // 2  # its cache cannot hold this, so reading on would gain nothing
            return True

    def _begin_reply(self, new_request: Callable[[HeadStart], EngineRequest], prefetch: Prefetch) -> None:
        head_start = self.head_starts[prefetch.cache_key.session] = HeadStart(prefetch.tokens, None)
        if len(self.head_starts) > MAX_HEAD_STARTS:
            del self.head_starts[next(iter(self.head_starts))]
        self._add(new_request(head_start))
