"""Applies a turn's biases, penalties, bans and grammar to a copy of the logits, in transformers' order."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from warmchat.constraints.grammar import Grammar
from warmchat.constraints.words import WordBiases, WordEnds
from warmchat.output.vocabulary import Vocabulary
from warmchat.protocol.options import Options
from warmchat.sampling.params import LogitsRow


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
        self._end_tokens = [token for token in end_tokens if token < size]
        self._prompt_tokens = np.unique(np.array(prompt if options.repetition_penalty else [], np.int64))
        biases = {int(token): bias for token, bias in (options.logit_bias or {}).items()}
        self._biased, self._biases = np.array(list(biases), np.int64), np.array(list(biases.values()), np.float32)
        self._word_biases = WordBiases(options.word_bias, vocabulary) if options.word_bias else None
        self._banned = WordEnds(options.bad_words, vocabulary) if options.bad_words else None
        self._lookback = 1 + max((each.longest for each in (self._word_biases, self._banned) if each), default=0)
        self._prompt_tail = list(prompt[-self._lookback :])

    def apply(self, logits: LogitsRow, reply: Sequence[int]) -> LogitsRow:
        row, recent = logits.copy(), [*self._prompt_tail, *reply[-self._lookback :]]
        row[self._biased] += self._biases
        if self._word_biases:
            for token, bias in self._word_biases.after(recent):
                row[token : token + 1] += bias  # a slice, since the tokenizer may have more ids than the model
        self._penalise(row, np.array(reply, np.int64))
        if self._banned:
            row[[token for token in self._banned.after(recent) if token < self._size]] = -np.inf
        if len(reply) < (self._options.min_tokens or 0):
            row[self._end_tokens] = -np.inf
        if self._grammar:
            np.putmask(row, self._grammar.disallowed(reply)[: len(row)], -np.inf)
        return row

    def forced(self, reply: Sequence[int]) -> list[int]:
        return self._grammar.forced(reply) if self._grammar else []

    def _penalise(self, row: LogitsRow, reply: NDArray[np.int64]) -> None:
        options = self._options
        if (penalty := options.repetition_penalty or 1) != 1:
            # A repeated token is assigned the same value, so is penalised once.
            seen = np.concatenate([self._prompt_tokens, reply])
            row[seen] = np.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)
        if options.presence_penalty or options.frequency_penalty:
            tokens, counts = np.unique(reply, return_counts=True)
            row[tokens] -= (options.presence_penalty or 0) + (options.frequency_penalty or 0) * counts
