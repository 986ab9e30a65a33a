"""Decides when the server closes a reply's reasoning block, so that the model answers."""

from collections.abc import Collection, Sequence

from warmchat.output.detokenizer import Detokenizer
from warmchat.output.vocabulary import Vocabulary
from warmchat.protocol.options import Options

ANSWER_TOKENS = 1024  # see `reasoning_budget`


def reasoning_budget(options: Options, context_room: int) -> int:
    """The length of reply at which its reasoning is closed.

    Without `reasoning_tokens`, the answer is left a quarter of the reply's limit, or `ANSWER_TOKENS` if that is more,
    but never over half. It is left that much of the context's room in any case.
    """

    def before_answer(limit: int) -> int:
        return limit - min(limit // 2, max(ANSWER_TOKENS, limit // 4))

    budget = options.reasoning_tokens
    if budget is None:
        budget = before_answer(options.max_tokens or context_room)
    return min(budget, before_answer(context_room))


class ReasoningLimit:
    """It goes only by the budget and the reply's tokens, so a reply that is resumed is closed at the same place."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        vocabulary: Vocabulary,
        budget: int,
        max_tokens: int,
        end_tokens: Collection[int],
        replay: Sequence[int],
    ) -> None:
        """`end_tokens` are the model's own. With a `max_tokens` of 0, nothing is ever closed."""
        self._detokenizer, self._vocabulary = detokenizer, vocabulary
        self._budget, self._max_tokens, self._end_tokens = budget, max_tokens, end_tokens
        self.reply = list(replay)  # the caller adds each token that it gives to the detokenizer

    def answer_now(self) -> None:
        """Any thread may call it."""
        self._budget = 0

    def closing_if_spent(self) -> list[int]:
        """The tokens that the server must write next, if any. It waits for the end of a character or a tag."""
        block = self._detokenizer.open_reasoning if len(self.reply) >= self._budget else None
        return self._closing(block.closing) if block and block.is_at_boundary else []

    def closing_instead_of(self, token: int) -> list[int]:
        """The tokens to write in its place, if it would end the reply inside its first reasoning block."""
        block = self._detokenizer.open_reasoning if token in self._end_tokens else None
        return self._closing(block.closing) if block and block.is_first else []

    def _closing(self, markup: str) -> list[int]:
        tokens = self._vocabulary.encode(markup)
        has_room = len(self.reply) + len(tokens) < self._max_tokens
        return tokens if has_room and self.reply[-len(tokens) :] != tokens else []
