"""Prefetches a session's likely next prompt: its history, and then the text that is being typed."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from typing import NamedTuple

from warmchat.prompt.builder import Prompt
from warmchat.protocol.codecs import Frame
from warmchat.protocol.errors import Refusal
from warmchat.protocol.frames import Input, Prepare
from warmchat.protocol.messages import Message
from warmchat.protocol.options import HELD, Options
from warmchat.serving.generator import PrefetchPart, random_seed
from warmchat.serving.input_processor import ConversationCache
from warmchat.serving.job import Job
from warmchat.serving.pool.registry import ModelNotLoaded
from warmchat.sessions.daily_usage import check_allowance
from warmchat.sessions.log import SessionLog
from warmchat.sessions.placement import place_for
from warmchat.sessions.services import Services
from warmchat.sessions.session_kv import cache_name
from warmchat.store.interface import StoreUnavailable
from warmchat.workers import is_large

log = logging.getLogger(__name__)

PAUSE_SECONDS = 0.35  # after this long without a `prepare`, the text is prefetched as a complete message
BUILD_SECONDS, BUSY_BUILD_SECONDS = 0.2, 1.0  # between prompt builds while the user types
MAX_BUILD_SHARE = 0.05  # the largest share of the time that builds may take, which matters in a long conversation
AFTER_TURN_SECONDS = 0.05  # the delay after a turn, since a client that sends again at once gains nothing
DUMMY_TEXT = "?"  # the user's message when only the history is prefetched


def dummy_input(reply: Message) -> list[Message]:
    """What will follow a reply: the results of its calls, or else a user's message."""
    dummy = Message(id="next", parent=reply["id"], turn="", role="user", content=DUMMY_TEXT)
    return [{**dummy, "role": "tool", "tool_call_id": call["id"]} for call in reply.get("tool_calls", ())] or [dummy]


class ModelPrompt(NamedTuple):
    model: str
    prompt: Prompt
    options: Options  # resolved


class ReadAhead:
    """A `prepare` only replaces the typed text.

    One task builds prompts from the latest text, so a backlog of frames costs nothing.
    """

    def __init__(
        self,
        services: Services,
        session_log: SessionLog,
        tokenizer_cache: ConversationCache,
        is_admitting: Callable[[], bool],
    ) -> None:
        self._is_admitting = is_admitting
        self._services, self._log, self._tokenizer_cache = services, session_log, tokenizer_cache
        self._name = cache_name(session_log.key)
        self._typed: Prepare | None = None
        self._typed_at = 0.0
        self._report: Callable[[Frame], None] = lambda frame: None
        self._options = Options()  # of the last turn, as trimming depends on them
        self._seed = random_seed()  # the next turn's default, so that its reply can be begun before it is sent
        self._attached = False
        self._task: asyncio.Task[None] | None = None

    def set_attached(self, attached: bool) -> None:
        if attached == self._attached:
            return
        self._attached = attached
        self._services.models.set_attached(self._name, attached)
        self.stop()
        self.schedule(0)

    def prepare(self, frame: Prepare, report: Callable[[Frame], None]) -> None:
        # A repeat would discard the closing tokens that are already prefetched.
        if is_large(frame) or frame != self._typed:
            self._typed, self._typed_at, self._report = frame, time.monotonic(), report
            self.schedule(0)

    def stop(self, options: Options | None = None) -> None:
        """Discard the typed text, because a turn with these options has started or the sockets have changed."""
        self._typed = None
        if options:
            self._options = options.model_copy(update=dict.fromkeys(HELD))
        self._cancel()

    def take_seed(self) -> int:
        """For a send that has none. No two sends get the same."""
        seed, self._seed = self._seed, random_seed()
        return seed

    def forget_options(self) -> None:
        self._options = Options()

    def restart(self) -> None:
        self._cancel()
        self.schedule(0)

    def _cancel(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = None

    def schedule(self, delay: float = AFTER_TURN_SECONDS) -> None:
        is_wanted = self._attached and not (self._services.settings.no_read_ahead or self._log.running_turn)
        if is_wanted and (self._task is None or self._task.done()):
            self._task = self._services.tasks.spawn(self._prefetch_loop(delay))

    async def _prefetch_loop(self, delay: float) -> None:
        await asyncio.sleep(delay)
        while delay and self._is_admitting():  # a build beside the next turn's would slow that one down
            await asyncio.sleep(delay)
        while not self._log.running_turn:
            typed, started = self._typed, time.monotonic()
            prompt = await self._build(typed)
            if not prompt and self._typed is None:
                return
            build_interval = max(
                BUSY_BUILD_SECONDS if self._services.quota.busy else BUILD_SECONDS,
                (time.monotonic() - started) / MAX_BUILD_SHARE,
            )
            has_text = typed is not None and not typed.is_empty
            if prompt:
                self._prefetch(prompt, "typing" if has_text else "history")
            while typed is not None or self._typed is not None:
                # Wait until typing pauses or, if there is newer text, until the next build is due.
                now, pause_at, build_at = time.monotonic(), self._typed_at + PAUSE_SECONDS, started + build_interval
                has_newer_text = self._typed is not typed
                if now >= pause_at or (has_newer_text and (typed is None or now >= build_at)):
                    break
                check_at = build_at if now < build_at else now + BUILD_SECONDS / 2
                await asyncio.sleep(min(pause_at, check_at) - now)
            job = await self._job(prompt) if self._typed is typed and prompt and has_text else None
            if self._typed is typed:
                if prompt and has_text:
                    self._prefetch(prompt, "whole", job)
                return

    def _prefetch(self, built: ModelPrompt, part: PrefetchPart, job: Job | None = None) -> None:
        with suppress(ModelNotLoaded), self._services.models.claim_loaded(built.model) as claim:
            claim.service.prefetch(built.prompt, self._log.key.owner, self._name, part, job)

    async def _job(self, built: ModelPrompt) -> Job | None:
        """For the start of the reply. A refusal of its options is left for the `send` to report."""
        with suppress(ModelNotLoaded, Refusal), self._services.models.claim_loaded(built.model) as claim:
            return await claim.service.inputs.job_for(self._log.key.owner, built.prompt, built.options, reply=True)
        return None

    async def _build(self, typed: Prepare | None) -> ModelPrompt | None:
        """None also if the model is not loaded. It is never loaded for this."""
        models, meta = self._services.models, self._log.meta
        next_input: Input = typed or Prepare(options=self._options)
        if next_input.is_empty:
            if not meta:
                return None
            next_input = next_input.model_copy(update={"content": DUMMY_TEXT, "messages": None})
        try:
            owner, cache = self._log.key.owner, self._tokenizer_cache
            placement = await place_for(self._services, self._log, next_input)
            await check_allowance(self._services.store, owner, self._services.assistants.chosen(placement.inherited))
            today = date.fromtimestamp(meta.created) if meta else date.today()
            name = models.allowed.resolve(placement.inherited.get("model"))
            with suppress(ModelNotLoaded), models.claim_loaded(name) as claim:
                options = claim.service.resolve_options(next_input.options, placement.inherited, self._seed)
                prompt = await claim.service.inputs.build_prompt(
                    owner, placement.path, options, today, cache, images=placement.images
                )
                return ModelPrompt(name, prompt, options)
        except Refusal as refusal:
            if typed:
                self._report(refusal.frame())
            if self._typed is typed:
                self._typed = None
        except StoreUnavailable:
            pass
        except Exception:
            log.exception("Reading ahead failed")
        return None
