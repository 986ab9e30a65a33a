"""Runs a started turn: stores the engine's output as events, and resumes from stored events after a crash."""

import asyncio
import logging
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from datetime import date
from typing import Any

from warmchat.engine.stopping import Reason
from warmchat.protocol.codecs import Frame
from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import Message, text_of
from warmchat.protocol.options import Options
from warmchat.protocol.transcript import extended
from warmchat.serving.generator import Generator
from warmchat.serving.input_processor import ConversationCache
from warmchat.serving.job import Job
from warmchat.serving.stream import ReplyStream
from warmchat.serving.updates import ReplyEnd, ReplyUpdate
from warmchat.serving.usage import TokenUsage
from warmchat.sessions.daily_usage import count_usage
from warmchat.sessions.log import Entry, SessionLog
from warmchat.sessions.next_step import NextStep
from warmchat.sessions.record import TurnRecord, prompt_digest
from warmchat.sessions.services import Services
from warmchat.sessions.session_kv import cache_name
from warmchat.sessions.sizes import size_of
from warmchat.sessions.tool_step import Answers, ToolStep
from warmchat.store.interface import Meta

log = logging.getLogger(__name__)

SendPaced = Callable[[Iterable[Frame]], asyncio.Future[None]]


class Turn:
    """The running turn of `session_log`, of which it is the only writer until it returns."""

    def __init__(
        self,
        services: Services,
        session_log: SessionLog,
        publish: Callable[[Frame], None],
        tokenizer_cache: ConversationCache,
        answers: Answers,
    ) -> None:
        assert session_log.meta and session_log.meta.running and session_log.running_turn
        self._services, self._log, self._publish = services, session_log, publish
        self._tokenizer_cache, self._answers = tokenizer_cache, answers
        self._meta: Meta = session_log.meta
        self._record = TurnRecord.load(session_log.meta.running)
        self.was_cancelled = self._record.cancelled
        self.key = session_log.running_turn
        # Another replica may know this server's default model by another path. `_rebuild_job` compares their files.
        name = self._record.options.get("model", "")
        self._model: str = name if name in services.models.allowed else services.settings.model
        self._device: str | None = None  # that it runs on, once it does
        self._context: int | None = None  # of its model, once it runs
        self.labels: dict[str, Any] = {"session": session_log.key.id, "turn": self.key, "model": self._model}
        self.labels["identity"], assistant = session_log.key.owner, self._record.options.get("assistant")
        if assistant:
            self.labels["assistant"] = assistant
        self._toolbox = services.assistants.toolbox(assistant)
        stored = [event.private for event in session_log.step_events if event.private and "tokens" in event.private]
        self._tokens: list[int] = [token for private in stored for token in private["tokens"]]
        self._stored_count = len(self._tokens)
        self._first_token_ms: float | None = stored[0]["first_token_ms"] if stored else None
        self._stream: ReplyStream | None = None
        self._send_logits: SendPaced | None = None
        self._is_detached = self._must_answer = False
        self._cancelled: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def cancelled(self) -> bool:
        return self._cancelled.done()

    def cancel(self, *, is_detached: bool = False) -> None:
        if not self.cancelled:
            self._is_detached = is_detached
            self._cancelled.set_result(None)
        if self._stream:
            self._stream.cancel()

    def answer_now(self) -> None:
        """Close the reasoning of the running reply, and of the turn's later steps."""
        self._must_answer = True
        if self._stream:
            self._stream.answer_now()

    async def generate(self, generator: Generator, job: Job, send_logits: SendPaced | None = None) -> None:
        """`send_logits` sends logits to the socket that asked for them."""
        self._send_logits = send_logits
        self._start(generator, job, alone=False)
        await self._run_to_end(generator, is_replying=True)

    async def _run_to_end(self, generator: Generator, *, is_replying: bool) -> None:
        """Replies alternate with their tool calls, until one makes none that the server runs."""
        while True:
            while is_replying:
                is_replying = await self._advance()
            if not self._is_calling_tools:
                return
            await ToolStep(self._log, self._toolbox).run(self._answers, self._cancelled)
            if not (job := await self._take_step(generator)):
                return
            self._start(generator, job, alone=False)
            is_replying = True

    async def _take_step(self, generator: Generator | None) -> Job | None:
        """Store the calls' results with the start of the next reply, and return its job.

        The turn ends instead if that cannot be built. With no `generator`, the caller ends it.
        """
        step = NextStep(self._message, await ToolStep(self._log, self._toolbox).finish())
        job, refusal = None, None
        if generator and self._toolbox and not self.cancelled:
            options = self._toolbox.options_after(Options.parse(self._record.options), len(step.reply["steps"]))
            path = [*self._log.transcript.path(self._message["parent"]), *step.messages]
            try:
                job = await self._build_job(generator, path, options, self._tokenizer_cache)
            except Refusal as error:
                refusal = error.code  # its message may quote a hidden result
        self._record = self._record.for_next_step(step.reply, job)
        if job and job.prompt.window:
            step.reply["window"] = job.prompt.window
        size = self._meta.size + size_of(step.added)
        self._meta = replace(self._meta, head=step.reply["id"], size=size, running=asdict(self._record))
        await self._log.write(step.entries(), self._meta, retry=True)
        self._tokens, self._stored_count = [], 0
        if refusal:
            await self._give_up("error", f"no reply could be built on the tools' results: {refusal}")
        elif generator and not job:
            await self._give_up("cancelled")
        return job

    async def recover(self, *, after_lost_lease: bool = False) -> None:
        """Resume the reply from its stored tokens.

        A turn that made no progress since its last recovery is suspected of crashing the server. It is retried in a
        batch by itself, and fails if that server dies too. `after_lost_lease` means that no server died, so there is no
        suspicion.
        """
        log.info("A reply is carried on", extra=self.labels | {"tokens": len(self._tokens)})
        self._services.metrics.of(self._model).takeovers.inc()
        suspected = not (after_lost_lease or self._is_calling_tools) and self._record.recovered_at == len(self._tokens)
        if suspected and self._record.tried_alone:
            log.error("A turn failed, as three servers died running it, the last one alone", extra=self.labels)
            await self._give_up("error", "the server kept stopping while it ran this turn")
            return
        if not suspected:
            await self._update_record(recovered_at=len(self._tokens), tried_alone=False)
        with self._services.models.claim(self._model) as claim:
            await claim.wait(self._publish_status, unless=self._cancelled)
            if failure := claim.resident.failure:
                await self._give_up("error", str(failure).removeprefix("options.model: "))
            elif not claim.resident.settled.done():
                await self._give_up("cancelled")
            else:
                await self._resume(claim.service, is_suspected=suspected)

    async def _resume(self, generator: Generator, *, is_suspected: bool) -> None:
        if self._is_calling_tools:
            await self._run_to_end(generator, is_replying=False)
            return
        job = await self._rebuild_job(generator)
        if job is None:
            await self._give_up("cancelled")
        elif not is_suspected:
            await self.generate(generator, job)
        else:
            async with self._services.quarantine:
                await self._update_record(tried_alone=True)
                self._start(generator, job, alone=True)
                while (running := await self._advance()) and self._stored_count == self._record.recovered_at:
                    pass
            await self._run_to_end(generator, is_replying=running)

    @property
    def _message(self) -> Message:
        return self._log.transcript.messages[self._meta.head]

    @property
    def _is_calling_tools(self) -> bool:
        return self._log.running_turn == self.key and self._log.is_calling_tools

    async def _build_job(
        self, generator: Generator, path: list[Message], options: Options, cache: ConversationCache
    ) -> Job:
        today, owner = date.fromisoformat(self._record.date), self._log.key.owner
        prompt = await generator.inputs.build_prompt(owner, path, options, today, cache)
        return await generator.inputs.job_for(owner, prompt, options, reply=self._record.reply)

    async def _rebuild_job(self, generator: Generator) -> Job | None:
        """The reply's original job, or None if this server would not make the same prompt with the same model."""
        record, model, path = self._record, generator.model, self._log.transcript.path(self._meta.head)
        if record.reply:
            path[-1] = {**path[-1], "content": text_of(path[-1])[: record.opening_length]}
            path[-1].pop("reasoning", None)
        try:
            job = await self._build_job(generator, path, Options.parse(record.options), ConversationCache())
        except Refusal:
            return None
        same = record.model == model.fingerprint and record.prompt == prompt_digest(job.prompt)
        return job if same and len(job.prompt.tokens) + len(self._tokens) < model.context else None

    async def _give_up(self, reason: Reason, error: str | None = None) -> None:
        """End the turn with what is stored, without running it again."""
        if self._is_calling_tools:
            await self._take_step(None)
        usage = TokenUsage(self._record.prompt_tokens, completion_tokens=len(self._tokens))
        end = ReplyEnd(reason, usage, error)
        if self._record.reply:  # a reply that reaches the engine is counted by its meter
            self._services.metrics.of(self._model).turns.labels(end.finish_reason).inc()
        await self._store(ReplyUpdate(end=end))

    async def _update_record(self, **changes: Any) -> None:
        self._record = replace(self._record, **changes)
        await self._log.write(meta=replace(self._meta, running=asdict(self._record)), retry=True)

    def _publish_status(self, status: dict[str, Any]) -> None:
        self._publish({"type": "status", "turn": self.key, **status})

    def _start(self, generator: Generator, job: Job, *, alone: bool) -> None:
        key, self._device = self._log.key, generator.model.running()["device"]
        self._context = generator.model.context
        self._stream = generator.start(job, key.owner, cache_name(key), replay=self._tokens, alone=alone)
        if self.cancelled:
            self._stream.cancel()
        if self._must_answer:
            self._stream.answer_now()

    async def _advance(self) -> bool:
        assert self._stream
        update = await self._stream.next()
        if self._must_answer and self._record.options.get("reasoning_tokens") != 0 and not update.end:
            await self._update_record(options=self._record.options | {"reasoning_tokens": 0})
        if update.status:
            self._publish_status(update.status)
        if update.logits and self._send_logits:
            sent = self._send_logits({"type": "logits", "turn": self.key, **fields} for fields in update.logits)
            await asyncio.wait([sent, self._cancelled], return_when=asyncio.FIRST_COMPLETED)
        await self._store(update)
        return update.end is None

    async def _store(self, update: ReplyUpdate) -> None:
        if update.tokens and self._first_token_ms is None:
            self._first_token_ms = self._elapsed_ms()
        self._tokens += update.tokens
        entries: list[Entry] = []
        if self._toolbox:  # its calls are not for the client to make
            update.calls = []
        if update.text or update.reasoning or update.scores or update.calls:
            delta: Frame = {"type": "delta", "turn": self.key, "text": update.text}
            private: dict[str, Any] = {"tokens": self._tokens[self._stored_count :]}
            if update.reasoning:
                delta["reasoning"] = update.reasoning
            if update.calls:
                delta["calls"] = update.calls
            if update.scores:
                delta["tokens"] = update.scores
            if not self._stored_count:
                private["first_token_ms"] = self._first_token_ms
            entries.append((delta, private))
            self._stored_count = len(self._tokens)
        if update.end:
            await count_usage(self._services.store, self._log.key.owner, update.end.usage)
        if update.end and self._toolbox and update.end.finish_reason == "tool_calls":
            message = self._finished_message(update, update.end)
            self._meta = replace(self._meta_after(message), running=asdict(self._record))
            step: Frame = {"type": "turn.step", "turn": self.key, "messages": [message]}
            await self._log.write([*entries, (step, None)], self._meta, retry=True)
        elif update.end:
            message = self._finished_message(update, update.end) if self._record.reply else self._message
            done: Frame = {"type": "turn.done", "turn": self.key, "message": message}
            if update.end.prompt_scores is not None:
                done["prompt_logprobs"] = update.end.prompt_scores
            elif update.end.error and not self._record.reply:  # there is no reply to hold the error
                self._publish(Refusal("internal", update.end.error).frame(self.key))
            await self._log.write([*entries, (done, None)], self._meta_after(message), retry=True)
            figures = {**message.get("usage", {}), **message.get("timing", {})} if self._record.reply else {}
            log.info("A turn has ended", extra=self.labels | {"reason": update.end.finish_reason, **figures})
        elif entries:
            await self._log.write(entries, retry=True)

    def _finished_message(self, last: ReplyUpdate, end: ReplyEnd) -> Message:
        message: Message = {
            **extended(self._message, last.text, last.reasoning),
            "reason": end.finish_reason,
            "usage": end.usage.for_message(),
            "timing": {"first_token_ms": self._first_token_ms, "total_ms": self._elapsed_ms()},
        }
        message.pop("partial_calls", None)
        if end.calls and (not self._toolbox or end.finish_reason == "tool_calls"):
            message["tool_calls"] = end.calls
        if end.error:
            message["error"] = end.error
        if self._is_detached and end.finish_reason == "cancelled":
            message["detached"] = True
        if self._context and end.fills(self._context):
            message["context_full"] = True
        if self._record.dropped:
            message["dropped"] = self._record.dropped
        return message

    def _meta_after(self, message: Message) -> Meta:
        if not self._record.reply:
            return replace(self._meta, updated=time.time(), running=None)
        generated = [text_of(message)[self._record.opening_length :], message.get("reasoning", "")]
        generated += [call["function"]["arguments"] for call in message.get("tool_calls", ())]
        usage = Counter(self._meta.usage)
        usage.update(message["usage"])
        return replace(
            self._meta,
            updated=time.time(),
            size=self._meta.size + len("".join(generated).encode()),
            usage=dict(usage),
            cache={"host": socket.gethostname(), "device": self._device},
            running=None,
        )

    def _elapsed_ms(self) -> float:
        return round(max(0.0, time.time() - self._record.started) * 1000, 2)
