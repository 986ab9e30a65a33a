"""Works out what a turn's biases, penalties, bans and grammar do to the logits of its next token."""

import copy
from collections.abc import Collection, Sequence

import numpy as np

from warmchat.constraints.grammar import Grammar
from warmchat.constraints.words import WordBiases, WordEnds
from warmchat.output.vocabulary import Vocabulary
from warmchat.protocol.options import Options
from warmchat.sampling.edits import LogitEdits
from warmchat.sampling.penalties import Penalties


def needs_logits_processor(options: Options) -> bool:
    penalties = options.presence_penalty, options.frequency_penalty, options.repetition_penalty not in (None, 1)
    return any((*penalties, options.min_tokens, options.bad_words, options.logit_bias, options.word_bias))


class OptionsProcessor:
    def __init__(
        self,
        options: Options,
        prompt: Sequence[int],
        end_tokens: Collection[int],
        vocabulary: Vocabulary,
        size: int,
        grammar: Grammar | None = None,
    ) -> None:
        """`prompt` holds the tokens that penalties and word lists look back at, and `size` is the number of logits."""
        self._options, self._grammar, self._size = options, grammar, size
        self._end_tokens = end_tokens
        self._penalties = Penalties(
            prompt, options.repetition_penalty or 1, options.presence_penalty or 0, options.frequency_penalty or 0
        )
        self._biases = {int(token): bias for token, bias in (options.logit_bias or {}).items()}
        self._word_biases = WordBiases(options.word_bias, vocabulary) if options.word_bias else None
        self._banned = WordEnds(options.bad_words, vocabulary) if options.bad_words else None
        self._lookback = 1 + max((each.longest for each in (self._word_biases, self._banned) if each), default=0)
        self._prompt_tail = list(prompt[-self._lookback :])

    def fork(self) -> "OptionsProcessor":
        """A processor for another reply to the same prompt. It shares the word lists, which never change."""
        forked = copy.copy(self)
        forked._penalties = copy.deepcopy(self._penalties)
        forked._grammar = self._grammar.fork() if self._grammar else None
        return forked

    def edits(self, reply: list[int]) -> LogitEdits:
        biases = self._biases_after(reply)
        biased, amounts = np.fromiter(biases, np.int32), np.fromiter(biases.values(), np.float32)
        return self._penalties.edits(reply, biased, amounts, self._grammar.allowed(reply) if self._grammar else None)

    def forced(self, reply: Sequence[int]) -> list[int]:
        return self._grammar.forced(reply) if self._grammar else []

    def _biases_after(self, reply: list[int]) -> dict[int, float]:
        """The tokenizer may have more ids than the model has logits, and those are left out."""
        biases, recent = dict(self._biases), [*self._prompt_tail, *reply[-self._lookback :]]
        if self._word_biases:
            for token, bias in self._word_biases.after(recent):
                biases[token] = biases.get(token, 0.0) + bias
        if self._banned:
            biases |= dict.fromkeys(self._banned.after(recent), -np.inf)
        if len(reply) < (self._options.min_tokens or 0):
            biases |= dict.fromkeys(self._end_tokens, -np.inf)
        return {token: bias for token, bias in biases.items() if token < self._size}
