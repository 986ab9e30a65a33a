"""One reply of a request/response API, as it comes."""

import time
from collections.abc import Callable, Collection
from dataclasses import replace

from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import STEP_SEPARATOR, Call, TokenScore
from warmchat.serving.stream import ReplyStream
from warmchat.serving.updates import ReplyEnd, ReplyUpdate
from warmchat.serving.usage import TokenUsage
from warmchat.sessions.completion_tools import CompletionTools

TICK_SECONDS = 2.0  # without news, an empty update comes this often, so that the caller can keep its stream alive


class CompletionOutput:
    """Accumulates one reply."""

    def __init__(
        self,
        stream: ReplyStream,
        end_tokens: Collection[int],
        tools: CompletionTools | None,
        on_calls: Callable[[list[Call]], None],
    ) -> None:
        """`on_calls` gets the calls that the client is to make."""
        self._stream, self._tools, self._on_calls = stream, tools, on_calls
        self._step_start = 0  # in `text`
        self.generated = 0  # tokens, in all steps
        self.earlier_prompts = 0  # the prompt tokens of the steps that have ended in tool calls
        self._end_tokens = end_tokens
        self.text = ""
        self.reasoning = ""
        self.scores: list[TokenScore] = []
        self.end: ReplyEnd | None = None
        self.first_token_at: float | None = None
        self._is_interrupted = False

    @property
    def usage(self) -> TokenUsage:
        assert self.end
        return self.end.usage

    async def next(self) -> ReplyUpdate:
        """The next update, with the scores of content tokens only. Raises `Refusal` if the reply fails."""
        update = await self._stream.next(TICK_SECONDS)
        if (end := update.end) and (end.reason == "error" or (end.reason == "cancelled" and not self._is_interrupted)):
            self.end = end
            raise Refusal("internal", end.error or "the reply was broken off")
        if update.tokens and self.first_token_at is None:
            self.first_token_at = time.monotonic()
        update.scores = [each for each in update.scores[update.content_start :] if each["id"] not in self._end_tokens]
        self.generated += len(update.tokens)
        self.text += update.text
        if self._tools:
            await self._keep_calls(self._tools, update)
        self.reasoning += update.reasoning
        self.scores += update.scores
        self.end = update.end
        if self.end:
            self._on_calls(self.end.calls)
        return update

    def interrupt(self) -> None:
        self._is_interrupted = True
        self._stream.cancel()

    async def _keep_calls(self, tools: CompletionTools, update: ReplyUpdate) -> None:
        """Take the calls out of the update. If the reply has ended with some, make them, and let it go on."""
        update.calls, end = [], update.end
        if end and end.finish_reason == "tool_calls" and not self._is_interrupted:
            written, self.earlier_prompts = (
                self.text[self._step_start :],
                self.earlier_prompts + end.usage.prompt_tokens,
            )
            self._stream, update.end = await tools.next_step(written, end.calls), None
            if self._is_interrupted:
                self._stream.cancel()
            if written:
                update.text, self.text = update.text + STEP_SEPARATOR, self.text + STEP_SEPARATOR
            self._step_start = len(self.text)
        elif end:
            update.end = replace(end, calls=[], usage=replace(end.usage, completion_tokens=self.generated))
