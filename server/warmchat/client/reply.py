"""One turn's reply, as the app sees it."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Literal

from warmchat.client.errors import ChatError
from warmchat.client.sentences import first_sentence
from warmchat.client.tool_steps import ToolStep
from warmchat.protocol.codecs import Frame
from warmchat.protocol.messages import Call, CallPiece, Message, PromptScore, TokenScore, is_running, text_of

# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
UNSPACED = r"\u3001-\u30ff\u3400-\u9fff\uff00-\uffef\U00020000-\U0003ffff"
WHOLE_WORD = re.compile(rf"\s*(?:[{UNSPACED}]|[^\s{UNSPACED}]++(?=[\s{UNSPACED}]))")

TextPiece = tuple[Literal["reasoning", "text"], str]


class Reply:
    """Returned by `Chat.send`. Iterating over it yields the text in pieces, each character exactly once."""

    def __init__(
        self,
        turn: str,
        cancel: Callable[[], Awaitable[None]],
        answer_now: Callable[[], Awaitable[None]],
        replace: Callable[[Message, str], Awaitable[Message]],
    ) -> None:
        self.turn = turn
        self.text = ""  # so far
        self.tokens: list[TokenScore] = []  # so far, with the option `logprobs`
        self.reasoning = ""  # so far
        self.prompt_tokens: list[PromptScore] = []  # once it has ended, with the option `prompt_logprobs`
        self.tool_calls: list[Call] = []  # once it has ended
        self.partial_calls: list[CallPiece] = []  # so far. Only those that end up in `tool_calls` are made.
        self.missed_scores = False  # whether logprobs or logits may have been missed; snapshots have neither
        # True while we have more text than the server, whose store lost its last writes and is regenerating them.
        self._ahead = False
        self._cancel, self._answer_now, self._replace = cancel, answer_now, replace
        self._kept: Message | None = None  # what `interrupt` has left of the reply
        self._interrupting = asyncio.Lock()
        self._steps: list[tuple[int, ToolStep]] = []  # each with the length of the text when it came
        self._outcome: Message | Exception | None = None
        self._changed, self._ended = asyncio.Event(), asyncio.Event()

    def __aiter__(self) -> AsyncIterator[str]:
        return self._pieces(lambda unread: unread)

    def words(self) -> AsyncIterator[str]:
        """The text one whole word at a time, each with the space before it."""

        def first_word(unread: str) -> str:
            word = WHOLE_WORD.match(unread)
            return word[0] if word else "" if self._outcome is None else unread

        return self._pieces(first_word)

    def sentences(self) -> AsyncIterator[str]:
        """The text one whole sentence or line at a time, each with the space after it."""

        def next_sentence(unread: str) -> str:
            # A tool call ends a sentence, so that "One moment." is spoken before the tool has finished.
            given = len(self.text) - len(unread)
            pauses = (self.text[given:end] for end, _ in self._steps)
            if before_call := next(filter(str.strip, pauses), ""):
                return first_sentence(before_call) or before_call
            return first_sentence(unread) or ("" if self._outcome is None else unread)

        return self._pieces(next_sentence)

    async def with_reasoning(self) -> AsyncIterator[TextPiece]:
        """The reasoning and the text in pieces, each with its kind."""
        async for piece in self.with_tools():
            if piece[0] != "tool":
                yield piece

    async def with_tools(self) -> AsyncIterator[TextPiece | tuple[Literal["tool"], ToolStep]]:
        """Like `with_reasoning`, and also each status of a tool that the server runs, at its place in the text."""
        reasoned = said = stepped = 0
        while True:
            end, step = self._steps[stepped] if stepped < len(self._steps) else (None, None)
            if piece := self.reasoning[reasoned:]:
                reasoned += len(piece)
                yield "reasoning", piece
            elif piece := self.text[said:end]:
                said += len(piece)
                yield "text", piece
            elif step:
                stepped += 1
                yield "tool", step
            elif self._outcome is None:
                await self._changed.wait()
            else:
                break
        await self.result()

    async def call_pieces(self) -> AsyncIterator[CallPiece]:
        """The tool calls while they are written: pieces of their arguments, each character exactly once."""
        given: dict[str, int] = {}
        while True:
            unread = (call for call in self.partial_calls if len(call["arguments"]) > given.get(call["id"], 0))
            if call := next(unread, None):
                start, given[call["id"]] = given.get(call["id"], 0), len(call["arguments"])
                yield {**call, "arguments": call["arguments"][start:]}
            elif self._outcome is None:
                await self._changed.wait()
            else:
                break
        await self.result()

    async def result(self) -> Message:
        """Wait for the finished message. A reply that failed on the server is returned too, with the reason `error`."""
        await self._ended.wait()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        assert self._outcome
        return self._outcome

    async def cancel(self) -> None:
        """Ask the server to stop. The reply ends soon after, and keeps its text."""
        if self._outcome is None:
            await self._cancel()

    async def answer_now(self) -> None:
        """Ask the model to stop reasoning, and answer."""
        if self._outcome is None:
            await self._answer_now()

    async def interrupt(self, heard: str) -> Message:
        """Stop the reply, and keep only `heard`, which is the start of its text. Returns the message that is kept.

        Later turns continue from that message. The whole reply stays in the tree as its sibling.
        """
        if not (isinstance(heard, str) and self.text.startswith(heard)):
            raise ChatError("invalid", "heard: expected the start of the reply's text", field="heard")
        async with self._interrupting:
            await self.cancel()
            # Wait for the end first: until then, a tool's step can still give the reply another parent.
            message = self._kept or await self.result()
            if text_of(message) != heard:
                message = self._kept = await self._replace(message, heard)
            return message

    async def _outdated(self, step: ToolStep) -> None:
        """Wait until the step's call has a later status, or the reply has ended."""
        while self._outcome is None and [each for _, each in self._steps if each.call == step.call][-1] is step:
            await self._changed.wait()

    async def _cancel_on(self, abort: asyncio.Event) -> None:
        waits = [asyncio.create_task(event.wait()) for event in (abort, self._ended)]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
        await self.cancel()

    async def _pieces(self, next_piece: Callable[[str], str]) -> AsyncIterator[str]:
        given = 0
        while self._outcome is None or given < len(self.text):
            if piece := next_piece(self.text[given:]):
                given += len(piece)
                yield piece
            else:
                await self._changed.wait()
        await self.result()

    def _add_scores(self, event: Frame) -> None:
        if not self._ahead:
            self.tokens += event.get("tokens", ())
        self.prompt_tokens = event.get("prompt_logprobs", self.prompt_tokens)

    def _add_step(self, step: ToolStep) -> None:
        self._steps.append((len(self.text), step))
        self._wake()

    def _update(self, message: Message, earlier_reasoning: str) -> bool:
        """Update from the server's current version of the message. Returns whether the reply has ended."""
        text, reasoning, running = (
            text_of(message),
            earlier_reasoning + message.get("reasoning", ""),
            is_running(message),
        )
        self._ahead = not (text.startswith(self.text) and reasoning.startswith(self.reasoning))
        if not self._ahead:
            self.text, self.reasoning, self.tool_calls = text, reasoning, message.get("tool_calls", [])
            self._update_calls(message)
            self._finish(None if running else message)
        elif not (running and self.text.startswith(text) and self.reasoning.startswith(reasoning)):
            self._finish(ChatError("lost", "the server lost the end of this reply, and now has a different one"))
        return self._outcome is not None

    def _update_calls(self, message: Message) -> None:
        """A call never gets shorter, though a store that lost its last writes may have less of it for a while."""
        finished = [CallPiece(id=call["id"], **call["function"]) for call in message.get("tool_calls", ())]
        calls = {call["id"]: call for call in self.partial_calls}
        for call in message.get("partial_calls", finished):
            calls[call["id"]] = max(calls.get(call["id"], call), call, key=lambda each: len(each["arguments"]))
        self.partial_calls = list(calls.values())

    def _finish(self, outcome: Message | Exception | None) -> None:
        self._outcome = outcome
        self._wake()
        if outcome is not None:
            self._ended.set()

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()
