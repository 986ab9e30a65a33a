"""Works out what a turn's biases, penalties, bans and grammar do to the logits of its next token."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmchat.constraints.grammar import Grammar
from warmchat.constraints.words import Breakers, WordBiases, WordEnds
from warmchat.output.vocabulary import Vocabulary
from warmchat.protocol.options import Options
from warmchat.sampling.dry import Dry, DryParams
from warmchat.sampling.edits import LogitEdits
from warmchat.sampling.penalties import Penalties

DEFAULT_BREAKERS = ("\n", ":", '"', "*")


def needs_logits_processor(options: Options) -> bool:
    penalties = options.presence_penalty, options.frequency_penalty, options.repetition_penalty not in (None, 1)
    biases = options.bad_words, options.logit_bias, options.word_bias
    return any((*penalties, *biases, options.min_tokens, options.dry_multiplier))


def _dry(options: Options, prompt: Sequence[int], vocabulary: Vocabulary) -> Dry | None:
    if not options.dry_multiplier:
        return None
    given = {
        "base": options.dry_base,
        "allowed_length": options.dry_allowed_length,
        "last_n": options.dry_penalty_last_n,
    }
    params: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    breakers = DEFAULT_BREAKERS if options.dry_sequence_breakers is None else options.dry_sequence_breakers
    return Dry(DryParams(options.dry_multiplier, **params), prompt, Breakers(breakers, vocabulary).tails)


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
        self.options, self._grammar, self._size = options, grammar, size
        self._end_tokens = end_tokens
        self._penalties = Penalties(
            prompt,
            options.repetition_penalty or 1,
            options.presence_penalty or 0,
            options.frequency_penalty or 0,
            -1 if options.penalty_last_n is None else options.penalty_last_n,
        )
        self._dry = _dry(options, prompt, vocabulary)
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
        edits = self._penalties.edits(reply, biased, amounts, self._grammar.allowed(reply) if self._grammar else None)
        return edits.with_deductions(*self._dry.penalties(reply)) if self._dry else edits

    def forced(self, reply: Sequence[int]) -> list[int]:
        return self._grammar.forced(reply) if self._grammar else []

    @property
    def schema(self) -> dict[str, Any] | None:
        """See `Grammar.schema`."""
        return self._grammar.schema if self._grammar else None

    def permits(self, reply: list[int], token: int) -> bool:
        if self._biases_after(reply).get(token) == -np.inf:
            return False
        return not self._grammar or (
            token < self._size and bool(self._grammar.allowed(reply)[token // 8] >> token % 8 & 1)
        )

    def permitted(self, reply: list[int]) -> NDArray[np.intp]:
        """All the tokens that it `permits`, in order."""
        mask = np.ones(self._size, np.uint8)
        if self._grammar:
            mask = np.unpackbits(self._grammar.allowed(reply), count=self._size, bitorder="little")
        mask[[token for token, bias in self._biases_after(reply).items() if bias == -np.inf]] = 0
        return np.flatnonzero(mask)

    def _biases_after(self, reply: list[int]) -> dict[int, float]:
        """The tokenizer may have more ids than the model has logits, and those are left out."""
        biases, recent = dict(self._biases), [*self._prompt_tail, *reply[-self._lookback :]]
        if self._word_biases:
            for token, bias in self._word_biases.after(recent):
                biases[token] = biases.get(token, 0.0) + bias
        if self._banned:
            biases |= dict.fromkeys(self._banned.after(recent), -np.inf)
        if len(reply) < (self.options.min_tokens or 0):
            biases |= dict.fromkeys(self._end_tokens, -np.inf)
        return {token: bias for token, bias in biases.items() if token < self._size}
