"""The engine thread's side of a reply: turns tokens into updates."""

import time
from collections.abc import Sequence
from typing import Any

from warmchat.engine.sequence import Counts
from warmchat.engine.stopping import Reason
from warmchat.output.detokenizer import Detokenizer
from warmchat.output.vocabulary import Vocabulary
from warmchat.protocol.messages import Alternative, PromptScore, TokenScore
from warmchat.sampling.params import Choice
from warmchat.serving.handover import Backpressure, Receiver, UpdateBatcher
from warmchat.serving.updates import ReplyEnd, ReplyUpdate
from warmchat.serving.usage import UsageCounter


def replay_tokens(tokens: Sequence[int], detokenizer: Detokenizer, usage: UsageCounter) -> str:
    """Bring a resumed reply's detokenizer and usage to where the reply stopped, and return its content so far."""
    text = ""
    for token in tokens:
        delta = detokenizer.push(token)
        usage.add_token(is_reasoning=bool(delta.reasoning))
        text += delta.text
    return text


class ReplyListener:
    """The engine's `Listener` for one reply. Once the engine has it, only the engine's thread may call it."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        vocabulary: Vocabulary,
        usage: UsageCounter,
        backpressure: Backpressure,
        batcher: UpdateBatcher,
        receiver: Receiver,
    ) -> None:
        self._detokenizer = detokenizer
        self._vocabulary = vocabulary
        self._usage = usage
        self._backpressure = backpressure
        self._batcher = batcher
        self._receiver = receiver
        self._has_sent_text = False
        self._prompt_scores: list[PromptScore] | None = None
        self._missing_prompt_scores = 0

    def expect_prompt_scores(self, tokens: list[int]) -> None:
        """Collect the scores of these prompt tokens. The first is listed without one, since nothing predicts it."""
        label = self._vocabulary.label
        self._prompt_scores = [PromptScore(id=token, text=label(token), logprob=None, top=[]) for token in tokens[:1]]
        self._missing_prompt_scores = len(tokens[1:])

    def has_room(self) -> bool:
        return self._backpressure.has_room()

    def on_queued(self) -> None:
        self._post(ReplyUpdate(status={"state": "queued"}))

    def on_prefill(self, done: int, total: int) -> None:
        self._post(ReplyUpdate(status={"state": "reading", "done": done, "total": total}))

    def on_prompt_token(self, position: int, choice: Choice) -> None:
        if self._prompt_scores is not None:
            self._prompt_scores += [PromptScore(**score) for score in self._scores(choice)]
            self._missing_prompt_scores -= 1
        if logits := _logits_fields(position, choice):
            self._post(ReplyUpdate(logits=logits))

    def on_token(self, choice: Choice) -> bool:
        position = self._usage.total_tokens
        delta = self._detokenizer.push(choice.token)
        self._usage.add_token(is_reasoning=bool(delta.reasoning))
        update = ReplyUpdate(
            text=delta.text,
            reasoning=delta.reasoning,
            tokens=[choice.token],
            scores=self._scores(choice),
            logits=_logits_fields(position, choice),
            content_start=1 if delta.reasoning else 0,
        )
        self._post(update)
        return self._detokenizer.stopped

    def on_end(self, reason: Reason, counts: Counts, error: str | None) -> None:
        delta = self._detokenizer.finish(is_complete=reason == "stop")
        prompt_scores = None if self._missing_prompt_scores else self._prompt_scores
        end = ReplyEnd(reason, self._usage.finish(counts), error, self._detokenizer.calls, prompt_scores)
        self._post(ReplyUpdate(text=delta.text, reasoning=delta.reasoning, end=end))

    def _scores(self, choice: Choice) -> list[TokenScore]:
        if choice.logprob is None:
            return []
        top = [self._labelled(*alternative) for alternative in choice.alternatives]
        return [TokenScore(**self._labelled(choice.token, choice.logprob), top=top)]

    def _labelled(self, token: int, logprob: float) -> Alternative:
        return Alternative(id=token, text=self._vocabulary.label(token), logprob=logprob)

    def _post(self, update: ReplyUpdate) -> None:
        update.posted_at = time.monotonic()
        self._batcher.post(self._receiver, update, urgent=not self._has_sent_text or update.end is not None)
        if update.text or update.reasoning:
            self._has_sent_text = True
        self._backpressure.produce(update)


def _logits_fields(position: int, choice: Choice) -> list[dict[str, Any]]:
    if choice.logits is None:
        return []
    return [{"position": position, "id": choice.token, "data": choice.logits.astype("<f4").tobytes()}]
