"""Validates a `send`, and stores the start of its turn."""

import hashlib
import json
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from datetime import date
from functools import partial

from warmchat.protocol.errors import Refusal
from warmchat.protocol.frames import Send
from warmchat.protocol.messages import text_of
from warmchat.protocol.options import PROMPT_OPTIONS
from warmchat.serving.generator import Generator
from warmchat.serving.input_processor import ConversationCache
from warmchat.serving.job import Job
from warmchat.serving.pool.residency import Claim
from warmchat.sessions.amendments import ANY_SEND
from warmchat.sessions.daily_usage import check_allowance
from warmchat.sessions.log import Entry, SessionLog
from warmchat.sessions.placement import Placement, place_for, title_of
from warmchat.sessions.record import TurnRecord, prompt_digest
from warmchat.sessions.services import Services
from warmchat.sessions.sizes import measured_size
from warmchat.store.interface import Meta

TURN_BYTES = 64  # the stored size of a turn's deduplication entry, apart from its key


@dataclass(frozen=True, slots=True)
class AdmittedTurn:
    """A turn that has been validated and built, but not yet stored."""

    placement: Placement
    meta: Meta
    job: Job | None = None  # None if there is nothing to compute
    claim: Claim[Generator] | None = None  # on the job's model


@dataclass(frozen=True, slots=True)
class ModelWait:
    """The wait of a send that is being tried again, now that its model has loaded."""

    claim: Claim[Generator]
    since: float


def _digest(send: Send) -> str:
    return hashlib.sha256(json.dumps(send.given(), sort_keys=True).encode()).hexdigest()[:24]


class Admission:
    def __init__(
        self, services: Services, log: SessionLog, send: Send, waited: ModelWait | None = None, seed: int | None = None
    ) -> None:
        """`seed` is for a send that has none."""
        self._services, self._log, self._send, self._seed = services, log, send, seed
        self._earlier_claim = waited.claim if waited else None
        self._arrived = waited.since if waited else time.time()
        self._digest = ""

    async def refuse_duplicate(self) -> None:
        self._digest = self._digest or await self._services.workers.run_if_large(
            self._log.key.owner, self._send, partial(_digest, self._send)
        )
        if remembered := self._log.turns.get(self._send.turn):
            digest, message_id = remembered.split()
            if digest not in (self._digest, ANY_SEND):
                raise Refusal("invalid", "turn: this key was already used for a different send", field="turn")
            raise Refusal("duplicate_turn", "this turn was already accepted", message_id=message_id)

    def follow_interrupted(self, turn: str) -> None:
        """A send that continues from a step of this turn goes after its last, so that each call has its result."""
        messages, head = self._log.transcript.messages, self._log.transcript.head
        parent = messages.get(self._send.parent or "")
        if parent and parent["turn"] == turn and parent.get("reason") == "tool_calls" and "steps" in messages[head]:
            self._send = self._send.model_copy(update={"parent": head})

    async def admit(
        self, tokenizer_cache: ConversationCache, claims: ExitStack, *, ignore_size_limit: bool = False
    ) -> AdmittedTurn:
        """Validate the send and build its job, changing nothing. Raises `Refusal` or `ModelNotLoaded`.

        The model is claimed until `claims` is closed. A send that is admitted a second time may `ignore_size_limit`.
        """
        settings, models, send = self._services.settings, self._services.models, self._send
        placement = await place_for(self._services, self._log, send, send.turn, reply=send.reply)
        last, name = placement.path[-1], models.allowed.resolve(placement.inherited.get("model"))
        if send.reply:
            last["model"] = name
        meta = self._log.meta or Meta(name, self._arrived, self._arrived)
        added = [*placement.added, last] if self._send.reply else placement.added
        size = (
            meta.size
            + len(send.turn)
            + TURN_BYTES
            + await measured_size(self._services.workers, self._log.key.owner, added)
        )
        if size > settings.max_session and not ignore_size_limit:
            text = f"the session would hold {size} bytes, and the limit is {settings.max_session} (--max-session)"
            raise Refusal("invalid", text, field="content" if self._send.messages is None else "messages")
        meta = replace(meta, model=name, updated=time.time(), head=last["id"], size=size)

        computes = send.reply or send.options.scores_prompt
        if not (computes or placement.images or any(getattr(send.options, each) for each in PROMPT_OPTIONS)):
            return AdmittedTurn(placement, meta)
        await check_allowance(
            self._services.store, self._log.key.owner, self._services.assistants.chosen(placement.inherited)
        )
        claim = claims.enter_context(models.claim_loaded(name, self._earlier_claim))
        generator, owner = claim.service, self._log.key.owner
        model, inputs = generator.model, generator.inputs
        if not computes:
            await inputs.check_options(owner, send.options)
            await inputs.check_images(owner, placement.path, placement.images, tokenizer_cache)
            return AdmittedTurn(placement, meta)

        options = generator.resolve_options(send.options, placement.inherited, self._seed)
        options = options.model_copy(update={"model": name})
        today = date.fromtimestamp(meta.created)  # so that the prompt's prefix does not change at midnight
        prompt = await inputs.build_prompt(
            owner, placement.path, options, today, tokenizer_cache, images=placement.images
        )
        await inputs.check_images(owner, placement.path, placement.images, tokenizer_cache)
        job = await inputs.job_for(owner, prompt, options, reply=send.reply)
        if send.reply and prompt.window:
            last["window"] = prompt.window
        if send.reply and prompt.dropped:
            last["dropped"] = prompt.dropped
        record = TurnRecord(
            options=options.given(),
            date=today.isoformat(),
            model=model.fingerprint,
            prompt=prompt_digest(prompt),
            prompt_tokens=len(prompt.tokens),
            opening_length=len(text_of(last)),
            dropped=prompt.dropped,
            started=self._arrived,
            reply=send.reply,
        )
        return AdmittedTurn(placement, replace(meta, running=asdict(record)), job, claim)

    async def commit(self, admitted_turn: AdmittedTurn) -> None:
        turn, added, last = self._send.turn, admitted_turn.placement.added, admitted_turn.placement.path[-1]
        entries: list[Entry] = [
            ({"type": "turn.started", "turn": turn, "messages": [*added, last] if self._send.reply else added}, None)
        ]
        if not admitted_turn.job:
            entries.append(({"type": "turn.done", "turn": turn, "message": last}, None))
        await self._log.write(
            entries,
            admitted_turn.meta,
            title=title_of(admitted_turn.placement.path),
            turns={turn: f"{self._digest} {last['id']}"},
            keep_from=self._log.start_of_last_turn,
        )
