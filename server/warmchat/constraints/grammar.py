"""Holds a reply to a grammar, through llguidance."""

import re
import threading
from collections.abc import Collection, Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from warmchat.cache.interface import common_prefix
from warmchat.output.parsers.markup import TAGS
from warmchat.output.vocabulary import Vocabulary
from warmchat.sampling.sampler import NoChoice

SPECIAL = b"\xff"  # llguidance's mark on a token that is not text
JSON_CHARACTERS = b'{}[]":,\\ '


class Unenforceable(Exception):
    """The message says why."""


def _summary(error: str) -> str:
    return re.sub(r"^at \d+\(\d+\): ", "", error.strip().partition("\n")[0])[:200]


class Grammar:
    """It moves to whatever reply it is shown, by way of the part that this shares with the last one."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._read: list[int] = []

    def ruled_out(self, reply: Sequence[int]) -> NDArray[np.bool_]:
        self._follow(reply)
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        if self._matcher.is_error():
            raise NoChoice(f"the schema could not be followed: {_summary(self._matcher.get_error())}")
        ruled_out: NDArray[np.bool_] = allowed == 0
        return ruled_out

    def forced(self, reply: Sequence[int]) -> list[int]:
        try:
            self._follow(reply)
        except NoChoice:
            return []
        return self._matcher.compute_ff_tokens()

    def _follow(self, reply: Sequence[int]) -> None:
        wanted = list(reply)
        kept = len(self._read) if wanted[: len(self._read)] == self._read else common_prefix(self._read, wanted)
        if kept < len(self._read):
            self._matcher.rollback(len(self._read) - kept)
        self._read = wanted[: kept + self._matcher.try_consume_tokens(wanted[kept:])]
        if len(self._read) < len(wanted):
            raise NoChoice("the reply has left its schema")


class _Spelling:
    """The vocabulary as llguidance asks for it. Its bytes are the tracker's, so what is allowed is what is sent."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, size: int, end_tokens: Collection[int]) -> None:
        self._vocabulary = vocabulary
        spelled = [*vocabulary.spellings[:size], *[b""] * (size - len(vocabulary.spellings))]
        for tag in TAGS:
            if (token := vocabulary.specials.get(tag, size)) < size:
                spelled[token] = tag.encode()
        self.special_token_ids = [token for token, text in enumerate(spelled) if not text or token in end_tokens]
        for token in self.special_token_ids:
            spelled[token] = SPECIAL + f"[{token}]".encode()
        self.tokens, self.eos_token_id = spelled, min(end_tokens)

    def __call__(self, text: str) -> list[int]:
        """The usual tokens, or single bytes where those would spell something else."""
        tokens = self._vocabulary.encode(text)
        if b"".join(self.tokens[token] for token in tokens if token < len(self.tokens)) == text.encode():
            return tokens
        return [token for byte in text.encode() for token in self._vocabulary.by_spelling.get(bytes([byte]), ())[:1]]


class GrammarCompiler:
    """Compiles grammars for one model. Call it on a worker thread."""

    def __init__(self, vocabulary: Vocabulary, size: int, end_tokens: Collection[int]) -> None:
        self._vocabulary, self._size = vocabulary, size
        self._end_tokens = sorted(token for token in end_tokens if token < size)
        self._tokenizer: LLTokenizer | None = None
        self._building = threading.Lock()

    def compile(self, lark: str, opening: str = "") -> Grammar:
        """Raises `Unenforceable`, or ValueError if `opening` does not begin a text of the grammar."""
        tokenizer = self._own_tokenizer()
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
        matcher.compute_bitmask()
        if faults := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
            raise Unenforceable(_summary(faults[0]))
        tokens = tokenizer.tokenize_str(opening)
        if matcher.try_consume_tokens(tokens) < len(tokens):
            raise ValueError(opening)
        return Grammar(matcher)

    def _own_tokenizer(self) -> LLTokenizer:
        if not self._end_tokens:
            raise Unenforceable("the model has no token with which to end a reply")
        if not all(bytes([byte]) in self._vocabulary.by_spelling for byte in JSON_CHARACTERS):
            raise Unenforceable("the model's tokenizer cannot write JSON")
        with self._building:
            if self._tokenizer is None:
                spelling = TokenizerWrapper(_Spelling(self._vocabulary, self._size, self._end_tokens))
                self._tokenizer = LLTokenizer(spelling, eos_token=self._end_tokens, slices=LLTokenizer.json_slices())
            return self._tokenizer
