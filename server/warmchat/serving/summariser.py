"""Has a model write the summary of some messages."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import date

from warmchat.prompt.summaries import SummaryPlan, tidied
from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import Message
from warmchat.protocol.options import Options
from warmchat.serving.generator import Generator
from warmchat.serving.input_processor import ConversationCache
from warmchat.serving.load.generation_config import DEFAULT_DRAFT_TOKENS
from warmchat.serving.usage import TokenUsage

RETRY_SECONDS = 0.25  # after a background summary has given way


@dataclass
class Summariser:
    """In the background, the engine cancels a summary for any other work. It then goes on from its tokens so far."""

    hold_model: Callable[[], AbstractContextManager[Generator]]
    owner: str
    session: str  # its name in the KV cache
    options: Options  # the conversation's, resolved; they decide how its prompts begin
    today: date
    cache: ConversationCache
    is_background: bool = False
    should_give_way: Callable[[], bool] = lambda: False
    usages: list[TokenUsage] = field(default_factory=list)  # of each chunk

    async def write(self, plan: SummaryPlan) -> str:
        """Raises `Refusal`."""
        summary = plan.previous
        for chunk in plan.chunks:
            tokens: list[int] = []
            while (extended := await self._try(plan, summary, chunk, tokens)) is None:
                await asyncio.sleep(RETRY_SECONDS)
            summary = extended or summary
        return summary

    async def _try(self, plan: SummaryPlan, previous: str, chunk: list[Message], tokens: list[int]) -> str | None:
        """None if it has given way. It adds to `tokens`."""
        with self.hold_model() as generator:
            if self.is_background and generator.engine.load.foreground:
                return None
            inputs, owner = generator.inputs, self.owner
            request = await inputs.summary_request(owner, plan, previous, chunk, self.options, self.today, self.cache)
            options = Options(max_tokens=request.max_tokens, temperature=0, seed=0, draft_tokens=DEFAULT_DRAFT_TOKENS)
            job = await inputs.job_for(owner, request.prompt, options, reply=True)
            stream = generator.start(job, owner, self.session, replay=tokens, is_background=self.is_background)
            try:
                while not (update := await stream.next(RETRY_SECONDS)).end:
                    tokens += update.tokens
                    if self.should_give_way():
                        stream.cancel()
            finally:
                stream.cancel()
            tokens += update.tokens
            if update.end.reason == "cancelled":
                return None
            if update.end.error:
                raise Refusal("internal", update.end.error)
            self.usages.append(update.end.usage)
            written = generator.model.vocabulary.spell([token for token in tokens if token not in job.end_tokens])
            return tidied(request.kept, written.decode(errors="ignore"), was_cut=update.end.reason == "length")
