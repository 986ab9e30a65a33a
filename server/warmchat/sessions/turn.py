"""The life of a started turn: from the engine's tokens to stored events, and back from stored events after a crash."""

import logging
import socket
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from datetime import date
from typing import Any

from warmchat.generation.encoder import Memo
from warmchat.generation.prompt import Prompt
from warmchat.generation.reply import End, Reply, Update
from warmchat.protocol.codecs import Frame
from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import Message, text_of
from warmchat.protocol.options import Options
from warmchat.sessions.log import Entry, SessionLog
from warmchat.sessions.record import Record, prompt_digest
from warmchat.sessions.services import Services, cache_name
from warmchat.store.interface import Meta

log = logging.getLogger(__name__)


class Turn:
    """The running turn of `session_log`, of which it is the only writer until it returns."""

    def __init__(self, services: Services, session_log: SessionLog, publish: Callable[[Frame], None]) -> None:
        assert session_log.meta and session_log.meta.running
        self._services, self._log, self._publish = services, session_log, publish
        self._meta: Meta = session_log.meta
        self._record = Record(**session_log.meta.running)
        self._options = Options.parse(self._record.options)
        self.key = self._message["turn"]
        stored = [event.private for event in session_log.events if event.private and event.frame["turn"] == self.key]
        self._tokens: list[int] = [token for private in stored for token in private["tokens"]]
        self._committed = len(self._tokens)
        self._first_token_ms: float | None = stored[0]["first_token_ms"] if stored else None
        self._reply: Reply | None = None
        self.cancelled = False

    def cancel(self) -> None:
        self.cancelled = True
        if self._reply:
            self._reply.cancel()

    async def generate(self, prompt: Prompt) -> None:
        self._start(prompt, alone=False)
        while await self._advance():
            pass

    async def recover(self, memo: Memo) -> None:
        suspected = self._record.recovered_at == len(self._tokens)
        if suspected and self._record.tried_alone:
            log.error("Turn %s failed: the server died three times while running it, the last time alone", self.key)
            await self._store(Update(end=End("error", "the server kept stopping while it ran this turn")))
            return
        if not suspected:
            await self._amend(recovered_at=len(self._tokens), tried_alone=False)
        prompt = await self._same_prompt(memo)
        if prompt is None:
            await self._store(Update(end=End("cancelled")))
        elif not suspected:
            await self.generate(prompt)
        else:
            async with self._services.quarantine:
                await self._amend(tried_alone=True)
                self._start(prompt, alone=True)
                while (running := await self._advance()) and self._committed == self._record.recovered_at:
                    pass
            while running:
                running = await self._advance()

    @property
    def _message(self) -> Message:
        return self._log.transcript.messages[self._meta.head]

    async def _same_prompt(self, memo: Memo) -> Prompt | None:
        """The prompt that the reply began from, unless the model, template, system prompt or context has changed."""
        record, model = self._record, self._services.generator.model
        *path, reply = self._log.transcript.path(self._meta.head)
        path.append({**reply, "content": text_of(reply)[: record.opening_length]})
        try:
            today = date.fromisoformat(record.date)
            prompt = await self._services.build_prompt(self._log.key.owner, path, self._options, today, memo)
        except Refusal:
            return None
        same = (model.fingerprint, prompt_digest(prompt)) == (record.model, record.prompt)
        return prompt if same and len(prompt.tokens) + len(self._tokens) < model.context else None

    async def _amend(self, **changes: Any) -> None:
        self._record = replace(self._record, **changes)
        await self._log.write(meta=replace(self._meta, running=asdict(self._record)), patient=True)

    def _start(self, prompt: Prompt, *, alone: bool) -> None:
        key = self._log.key
        self._reply = self._services.generator.start(
            prompt, self._options, key.owner, cache_name(key), replay=self._tokens, alone=alone
        )
        if self.cancelled:
            self._reply.cancel()

    async def _advance(self) -> bool:
        assert self._reply
        update = await self._reply.next()
        if update.status:
            self._publish({"type": "status", "turn": self.key, **update.status})
        await self._store(update)
        return update.end is None

    async def _store(self, update: Update) -> None:
        if update.tokens and self._first_token_ms is None:
            self._first_token_ms = self._elapsed_ms()
        self._tokens += update.tokens
        entries: list[Entry] = []
        if update.text or update.scores:
            delta: Frame = {"type": "delta", "turn": self.key, "text": update.text}
            private: dict[str, Any] = {"tokens": self._tokens[self._committed :]}
            if update.scores:
                delta["tokens"] = update.scores
            if not self._committed:
                private["first_token_ms"] = self._first_token_ms
            entries.append((delta, private))
            self._committed = len(self._tokens)
        if update.end:
            message = self._finished(update.text, update.end)
            entries.append(({"type": "turn.done", "turn": self.key, "message": message}, None))
            await self._log.write(entries, self._meta_after(message), patient=True)
        elif entries:
            await self._log.write(entries, patient=True)

    def _finished(self, last_text: str, end: End) -> Message:
        message: Message = {
            **self._message,
            "content": text_of(self._message) + last_text,
            "reason": end.reason,
            "usage": {
                "prompt_tokens": self._record.prompt_tokens,
                "cached_tokens": end.counts.cached or 0,
                "completion_tokens": len(self._tokens),
                "proposed_tokens": end.counts.proposed,
                "accepted_tokens": end.counts.accepted,
            },
            "timing": {"first_token_ms": self._first_token_ms, "total_ms": self._elapsed_ms()},
        }
        if end.error:
            message["error"] = end.error
        if self._record.dropped:
            message["dropped"] = self._record.dropped
        return message

    def _meta_after(self, message: Message) -> Meta:
        usage = Counter(self._meta.usage)
        usage.update(message["usage"])
        return replace(
            self._meta,
            updated=time.time(),
            size=self._meta.size + len(text_of(message)[self._record.opening_length :].encode()),
            usage=dict(usage),
            cache={"host": socket.gethostname(), "device": self._services.generator.model.runner.device},
            running=None,
        )

    def _elapsed_ms(self) -> float:
        return round(max(0.0, time.time() - self._record.started) * 1000, 2)
