"""What is done in idle time for a conversation that is filling its context: its summary, and the next trim's KV."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import date
from functools import partial

from warmchat.prompt.compaction import Compaction
from warmchat.protocol.errors import Refusal
from warmchat.protocol.frames import Input, SentMessage
from warmchat.protocol.messages import Message
from warmchat.protocol.options import HELD, Options
from warmchat.serving.generator import Generator
from warmchat.serving.input_processor import ConversationCache
from warmchat.serving.pool.registry import ModelNotLoaded
from warmchat.serving.summariser import RETRY_SECONDS, Summariser
from warmchat.sessions.amendments import add_summary
from warmchat.sessions.log import SessionLog
from warmchat.sessions.placement import place_for
from warmchat.sessions.read_ahead import dummy_input
from warmchat.sessions.services import Services
from warmchat.sessions.session_kv import cache_name
from warmchat.store.interface import StoreUnavailable

log = logging.getLogger(__name__)

START_SHARE = 0.5  # of the context, that the last turn must have used
DELAY_SECONDS = 0.1  # after a turn, so that the prefetch of its history goes first
PATIENCE_SECONDS = 1800  # for a server that is never idle; the session's next turn tries again

Amend = Callable[[Callable[[SessionLog], Awaitable[None]]], Awaitable[None]]  # see `Session.amend`


class Upkeep:
    """It needs no attached socket, and goes on through the session's turns, to which the engine makes it give way."""

    def __init__(
        self,
        services: Services,
        session_log: SessionLog,
        amend: Amend,
        is_admitting: Callable[[], bool],
        on_end: Callable[[], None],
    ) -> None:
        self._services, self._log, self._amend, self._on_end = services, session_log, amend, on_end
        self._is_admitting = is_admitting
        self._name, self._cache = cache_name(session_log.key), ConversationCache()
        self._options = Options()  # of the last turn
        self._is_due = False
        self._task: asyncio.Task[None] | None = None

    @property
    def is_running(self) -> bool:
        return self._task is not None and not self._task.done()

    def note_turn(self, options: Options) -> None:
        self._options, self._is_due = options.model_copy(update=dict.fromkeys(HELD)), True

    def schedule(self) -> None:
        if self._is_due and not self.is_running and self._filling_reply():
            self._task = self._services.tasks.spawn(self._run())
            self._task.add_done_callback(lambda _: self._on_end())

    def stop(self) -> None:
        """Also forgets the conversation's text."""
        if self._task:
            self._task.cancel()
        self._task = None
        self._cache.clear()
        self._options, self._is_due = Options(), False

    def _filling_reply(self) -> Message | None:
        """The last reply, if it has ended and the context is in question."""
        reply = self._log.transcript.messages.get(self._log.transcript.head)
        if not reply or "usage" not in reply or self._options.overflow == "error":
            return None
        return reply if "window" in reply or self._is_near_trim(reply) else None

    def _is_near_trim(self, reply: Message) -> bool:
        facts, usage = self._services.models.facts.get(reply.get("model", "")), reply["usage"]
        return facts is not None and usage["prompt_tokens"] + usage["completion_tokens"] > START_SHARE * facts.context

    async def _run(self) -> None:
        try:
            with suppress(ModelNotLoaded, TimeoutError):
                async with asyncio.timeout(PATIENCE_SECONDS):
                    while self._is_due and (reply := await self._after_pause()):
                        self._is_due = False
                        await self._follow(reply)
        except (Refusal, StoreUnavailable) as error:
            cause = error.code if isinstance(error, Refusal) else str(error)
            log.info("A conversation's idle work was left undone: %s", cause, extra={"session": self._log.key.id})
        except Exception:
            log.exception("A conversation's idle work failed")

    async def _after_pause(self) -> Message | None:
        """`_filling_reply`, once the turns have paused, so that those that come back to back are not slowed."""
        seq = None
        while (seq != self._log.seq or self._is_admitting()) and self._filling_reply():
            seq = self._log.seq
            await asyncio.sleep(DELAY_SECONDS)
        return self._filling_reply()

    async def _follow(self, reply: Message) -> None:
        assert self._log.meta
        owner, today, model = self._log.key.owner, date.fromtimestamp(self._log.meta.created), reply.get("model", "")
        placement = await place_for(self._services, self._log, self._likely_input(reply))
        path, is_near_trim = placement.path, self._is_near_trim(reply)
        with self._hold(model) as generator:
            inputs, options = generator.inputs, generator.resolve_options(self._options, placement.inherited)
            compaction = None
            if options.overflow == "compact":
                compaction = await inputs.plan_compaction(owner, path, options, self._cache, ahead=is_near_trim)
            can_warm = generator.can_share_kv and not self._services.settings.no_read_ahead
            if not compaction and is_near_trim and can_warm:
                prompt = await inputs.build_next_trim(owner, path, options, today, self._cache)
                generator.prefetch(prompt, owner, self._name, "next trim")
            del generator, inputs  # the model may be unloaded while the summary waits
        if compaction:
            await self._compact(compaction, model, options, today)

    async def _compact(self, compaction: Compaction, model: str, options: Options, today: date) -> None:
        def is_model_leaving() -> bool:
            return not self._services.models.is_loaded(model)

        hold, owner = partial(self._hold, model), self._log.key.owner
        summariser = Summariser(hold, owner, self._name, options, today, self._cache, True, is_model_leaving)
        async with self._services.summarising:
            summary = await summariser.write(compaction.plan)
        while summary:
            try:
                await self._amend(partial(add_summary, compaction=compaction, summary=summary))
            except Refusal:  # a reply is running
                await asyncio.sleep(RETRY_SECONDS)
            else:
                self._is_due = True
                return

    def _likely_input(self, reply: Message) -> Input:
        messages = list(map(SentMessage.parse, dummy_input(reply)))
        return Input(messages=messages, parent=reply["id"], options=self._options)

    @contextmanager
    def _hold(self, model: str) -> Iterator[Generator]:
        with self._services.models.claim_loaded(model) as claim:
            yield claim.service
