"""The engine thread's side of a reply: turns tokens into updates."""

import logging
import time
from collections.abc import Callable, Sequence

from warmchat.engine.sequence import Counts
from warmchat.engine.stopping import Reason
from warmchat.output.detokenizer import Detokenizer
from warmchat.output.vocabulary import Vocabulary
from warmchat.protocol.messages import Alternative, PromptScore, TokenScore
from warmchat.sampling.params import Choice, LogitsRow
from warmchat.serving.handover import Backpressure, Receiver, UpdateBatcher
from warmchat.serving.reasoning_limit import ReasoningLimit
from warmchat.serving.updates import ReplyEnd, ReplyUpdate
from warmchat.serving.usage import UsageCounter

log = logging.getLogger(__name__)


def replay_tokens(tokens: Sequence[int], detokenizer: Detokenizer, usage: UsageCounter) -> str:
    """Bring a resumed reply's detokenizer and usage to where the reply stopped, and return its content so far."""
    text = ""
    for token in tokens:
        delta = detokenizer.push(token)
        usage.add_token(is_reasoning=bool(delta.reasoning))
        text += delta.text
    return text


class ReplyListener:
    """The engine's `Listener` for one reply. Once the engine has it, only the engine's thread may call it.

    To close a reasoning block, it adds the closing tokens itself and ends the engine's request. The reply goes on in a
    new request, which finds its KV in the cache, so the engine needs to know nothing of reasoning.
    """

    def __init__(
        self,
        detokenizer: Detokenizer,
        vocabulary: Vocabulary,
        usage: UsageCounter,
        backpressure: Backpressure,
        batcher: UpdateBatcher,
        receiver: Receiver,
        limit: ReasoningLimit,
        resume: Callable[["ReplyListener"], None],
    ) -> None:
        """`resume` gives the engine a request to go on after `limit.reply`."""
        self._detokenizer = detokenizer
        self._vocabulary = vocabulary
        self._usage = usage
        self._backpressure = backpressure
        self._batcher = batcher
        self._receiver = receiver
        self._limit, self._resume = limit, resume
        self.must_resume = False  # it has closed a reasoning block, with tokens that the engine's sequence lacks
        self._earlier_counts = Counts()  # of the reply's requests that have ended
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
        self._update().status = {"state": "queued"}

    def on_prefill(self, done: int, total: int) -> None:
        self._update().status = {"state": "reading", "done": done, "total": total}

    def on_prompt_token(self, position: int, choice: Choice) -> None:
        if self._prompt_scores is not None:
            self._prompt_scores += [PromptScore(**score) for score in self._scores(choice)]
            self._missing_prompt_scores -= 1
        if choice.logits is not None:
            self._add_logits(position, choice.token, choice.logits)

    def on_token(self, choice: Choice) -> bool:
        is_scored = choice.logprob is not None
        if closing := self._limit.closing_instead_of(choice.token):
            return self._close_reasoning(closing, is_scored=is_scored)
        self._add_token(choice)
        return self._detokenizer.stopped or self.close_spent_reasoning(is_scored=is_scored)

    def close_spent_reasoning(self, *, is_scored: bool) -> bool:
        """Return whether it was spent."""
        closing = self._limit.closing_if_spent()
        return bool(closing) and self._close_reasoning(closing, is_scored=is_scored)

    def on_end(self, reason: Reason, counts: Counts, error: str | None) -> None:
        counts = self._earlier_counts = self._earlier_counts.followed_by(counts)
        if self.must_resume and reason == "stop":
            self.must_resume = False
            self._resume(self)
            return
        update, detokenizer = self._update(), self._detokenizer
        try:
            text, reasoning, pieces = detokenizer.finish(is_complete=reason == "stop")
            calls = detokenizer.calls
        except Exception as failure:
            log.exception("Parsing the end of a reply failed")
            reason, error, calls = "error", error or f"parsing the reply raised {type(failure).__name__}", []
        else:
            update.text += text
            update.reasoning += reasoning
            update.calls += pieces
        usage, prompt_scores = self._usage.finish(counts), None if self._missing_prompt_scores else self._prompt_scores
        update.end = ReplyEnd(reason, usage, error, calls, prompt_scores, detokenizer.stop_string)
        self._batcher.hurry(self._receiver)

    def _close_reasoning(self, closing: list[int], *, is_scored: bool) -> bool:
        for token in closing:
            self._add_token(Choice(token, 0.0 if is_scored else None))
        self.must_resume = True
        return True

    def _add_token(self, choice: Choice) -> None:
        self._limit.reply.append(choice.token)
        if choice.logits is not None:
            self._add_logits(self._usage.total_tokens, choice.token, choice.logits)
        was_reasoning = choice.logprob is not None and self._detokenizer.open_reasoning
        update, (text, reasoning, calls) = self._update(), self._detokenizer.push(choice.token)
        update.tokens.append(choice.token)
        update.sampled_at.append(time.monotonic())
        update.text += text
        if reasoning:
            update.reasoning += reasoning
        if choice.logprob is not None:
            update.scores += self._scores(choice)
            if not text and (reasoning or was_reasoning or self._detokenizer.open_reasoning):
                update.content_start = len(update.tokens)
        if calls:
            update.calls += calls
        if text or reasoning or calls:
            self._has_sent_text = True
        self._usage.add_token(is_reasoning=bool(reasoning))
        self._backpressure.produce(tokens=1, logits_rows=0)

    def _scores(self, choice: Choice) -> list[TokenScore]:
        if choice.logprob is None:
            return []
        top = [self._labelled(*alternative) for alternative in choice.alternatives]
        return [TokenScore(**self._labelled(choice.token, choice.logprob), top=top)]

    def _labelled(self, token: int, logprob: float) -> Alternative:
        return Alternative(id=token, text=self._vocabulary.label(token), logprob=logprob)

    def _add_logits(self, position: int, token: int, logits: LogitsRow) -> None:
        self._update().logits.append({"position": position, "id": token, "data": logits.astype("<f4").tobytes()})
        self._backpressure.produce(tokens=0, logits_rows=1)

    def _update(self) -> ReplyUpdate:
        """The update to add news to, which outdates any status. Until there has been text, it is sent at once."""
        update = self._batcher.pending(self._receiver)
        update.status = None
        if not self._has_sent_text:
            self._batcher.hurry(self._receiver)
        return update
