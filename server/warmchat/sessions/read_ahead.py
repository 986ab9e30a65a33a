"""Tells the engine what a session's next prompt is likely to be: its history, and then what is being typed."""

import asyncio
import logging
import time
from collections.abc import Callable
from datetime import date

from warmchat.prompt.builder import Prompt
from warmchat.prompt.tokenizer import TokenizerCache
from warmchat.protocol.codecs import Frame
from warmchat.protocol.errors import Refusal
from warmchat.protocol.frames import Input, Prepare
from warmchat.protocol.options import HELD, Options
from warmchat.sessions.log import SessionLog
from warmchat.sessions.placement import held_along, place
from warmchat.sessions.services import Services
from warmchat.sessions.session_kv import cache_name

log = logging.getLogger(__name__)

PAUSE_SECONDS = 0.35  # without a frame, after which the text is read as if it were complete
BUILD_SECONDS, BUSY_BUILD_SECONDS = 0.2, 1.0  # between prompts built while typing goes on
BUILD_SHARE = 0.05  # and in a long conversation, the most time that building them may take
AFTER_TURN_SECONDS = 0.05  # a program that sends its next turn at once gains nothing
PLACEHOLDER = "?"


class ReadAhead:
    """Frames only replace what is wanted. One task builds prompts from it, so those that queue up cost nothing."""

    def __init__(self, services: Services, session_log: SessionLog, tokenizer_cache: TokenizerCache) -> None:
        self._services, self._log, self._tokenizer_cache = services, session_log, tokenizer_cache
        self._name = cache_name(session_log.key)
        self._typed: Prepare | None = None
        self._typed_at = 0.0
        self._report: Callable[[Frame], None] = lambda frame: None
        self._options = Options()  # of the last turn, as trimming depends on them
        self._attached = False
        self._task: asyncio.Task[None] | None = None

    def set_attached(self, attached: bool) -> None:
        if attached == self._attached:
            return
        self._attached = attached
        self._services.generator.engine.set_attached(self._name, attached)
        self.stop()
        self.resume(0)

    def prepare(self, frame: Prepare, report: Callable[[Frame], None]) -> None:
        if frame != self._typed:  # or the closing tokens that were read for it would be dropped
            self._typed, self._typed_at, self._report = frame, time.monotonic(), report
            self.resume(0)

    def stop(self, options: Options | None = None) -> None:
        """A turn has come, with these options, or the session has gone. What was typed no longer counts."""
        self._typed, self._options = None, options.model_copy(update=dict.fromkeys(HELD)) if options else self._options
        if self._task:
            self._task.cancel()
        self._task = None

    def resume(self, delay: float = AFTER_TURN_SECONDS) -> None:
        is_wanted = self._attached and not (self._services.settings.no_read_ahead or self._log.running_turn)
        if is_wanted and (self._task is None or self._task.done()):
            self._task = self._services.tasks.spawn(self._follow(delay))

    async def _follow(self, delay: float) -> None:
        await asyncio.sleep(delay)
        while not self._log.running_turn:
            typed, started = self._typed, time.monotonic()
            prompt = await self._build(typed)
            gap = max(
                BUSY_BUILD_SECONDS if self._services.quota.busy else BUILD_SECONDS,
                (time.monotonic() - started) / BUILD_SHARE,
            )
            is_text = typed is not None and not typed.is_empty
            if prompt:
                self._services.generator.prefetch(
                    prompt, self._log.key.owner, self._name, "typing" if is_text else "history"
                )
            while typed is not None or self._typed is not None:
                # Wait for the pause, or with newer text for the next build, whichever comes first.
                now, pause = time.monotonic(), self._typed_at + PAUSE_SECONDS
                if now >= pause or (self._typed is not typed and (typed is None or now >= started + gap)):
                    break
                await asyncio.sleep(min(pause, started + gap if now < started + gap else now + BUILD_SECONDS / 2) - now)
            if self._typed is typed:
                if prompt and is_text:
                    self._services.generator.prefetch(prompt, self._log.key.owner, self._name, "whole")
                return

    async def _build(self, typed: Prepare | None) -> Prompt | None:
        settings, generator, meta = self._services.settings, self._services.generator, self._log.meta
        wanted: Input = typed or Prepare(options=self._options)
        if wanted.is_empty:
            if not meta:
                return None
            wanted = wanted.model_copy(update={"content": PLACEHOLDER, "messages": None})
        try:
            placement = place(self._log.transcript, wanted, system_is_fixed=settings.system_prompt is not None)
            today = date.fromtimestamp(meta.created) if meta else date.today()
            options = generator.resolve_options(wanted.options, held_along(placement.path))
            await generator.inputs.check_images(self._log.key.owner, wanted.images(), self._tokenizer_cache)
            return await generator.inputs.build_prompt(
                self._log.key.owner, placement.path, options, today, self._tokenizer_cache
            )
        except Refusal as refusal:
            if typed:
                self._report(refusal.frame())
        except Exception:
            log.exception("Reading ahead failed")
        return None
