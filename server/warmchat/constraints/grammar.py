"""Constrains a reply to a grammar, with llguidance."""

import copy
import re
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from warmchat.cache.types import common_prefix
from warmchat.output.vocabulary import Vocabulary
from warmchat.sampling.sampler import NoChoice

SPECIAL = b"\xff"  # llguidance's mark on a token that is not text
JSON_CHARACTERS = b'{}[]":,\\ '
MAX_SECONDS, SECONDS_PER_TOKEN = 1.0, 0.02  # of CPU time for one reply's masks: in a burst, and on average
# A long forced text is tokenised one window at a time. The window has room for this many of the longest token, of which
# `CUT_TOKENS` are dropped, and llguidance holds back up to five more.
WINDOW_TOKENS, CUT_TOKENS = 16, 4
MIN_WINDOW_CHARACTERS = 256


class Unenforceable(Exception):
    """The grammar cannot be compiled. The message says why."""


def _summary(error: str) -> str:
    return re.sub(r"^at \d+\(\d+\): ", "", error.strip().partition("\n")[0])[:200]


class Grammar:
    """A matcher that can be asked about any reply.

    It rolls back to the common prefix with the previous reply and consumes the rest, so drafts and beams need no
    special handling.
    """

    def __init__(self, matcher: LLMatcher, size: int) -> None:
        self._matcher, self._size = matcher, size
        self.schema: dict[str, Any] | None = None  # set if the whole reply is JSON of this schema
        self._consumed: list[int] = []
        # The last reply that had forced tokens, with them, and where they start. llguidance would work out the whole
        # run again for each of its tokens.
        self._run: list[int] = []
        self._run_start = 0
        self._seconds_left = MAX_SECONDS

    def fork(self) -> "Grammar":
        """A copy for another reply."""
        forked = copy.copy(self)
        forked._matcher = self._matcher.deep_copy()
        return forked

    def allowed(self, reply: Sequence[int]) -> NDArray[np.uint8]:
        """A bit for each token, the lowest first, that says whether it may follow `reply`."""
        if run := self._rest_of_run(reply):
            mask = np.zeros((self._size + 31) // 32 * 4, np.uint8)
            mask[run[0] // 8] = 1 << run[0] % 8
            return mask
        with self._budget():
            self._seek(reply)
            mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise NoChoice(f"the schema could not be followed: {_summary(self._matcher.get_error())}")
        if np.count_nonzero(mask) == 1:
            self.forced(reply)
        return mask

    def forced(self, reply: Sequence[int]) -> list[int]:
        """The tokens that must follow `reply`, for as long as the grammar allows only one, up to a window of text."""
        if run := self._rest_of_run(reply):
            return run
        with suppress(NoChoice), self._budget():
            self._seek(reply)
            run = self._matcher.compute_ff_tokens()
            # If the forced text ends inside a character, llguidance puts those bytes straight after the window.
            if run := run and run[: self._matcher.validate_tokens(run)]:
                self._run, self._run_start = [*reply, *run], len(reply)
        return run

    def _rest_of_run(self, reply: Sequence[int]) -> list[int]:
        is_inside = self._run_start <= len(reply) < len(self._run) and self._run[: len(reply)] == list(reply)
        return self._run[len(reply) :] if is_inside else []

    @contextmanager
    def _budget(self) -> Iterator[None]:
        """Every reply waits for this work, so a grammar that is slow again and again must fail."""
        if self._seconds_left < 0:
            raise NoChoice("the schema takes too long to follow: simplify it")
        started = time.thread_time()
        yield
        self._seconds_left = min(MAX_SECONDS, self._seconds_left + SECONDS_PER_TOKEN) - (time.thread_time() - started)

    def _seek(self, reply: Sequence[int]) -> None:
        wanted = list(reply)
        kept = (
            len(self._consumed)
            if wanted[: len(self._consumed)] == self._consumed
            else common_prefix(self._consumed, wanted)
        )
        if kept < len(self._consumed):
            self._matcher.rollback(len(self._consumed) - kept)
        self._consumed = wanted[: kept + self._matcher.try_consume_tokens(wanted[kept:])]
        if len(self._consumed) < len(wanted):
            raise NoChoice("the reply has left its schema")


class _LlguidanceVocabulary:
    """The vocabulary in llguidance's form.

    It uses the detokenizer's bytes, so the grammar checks exactly the text that is sent.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, size: int, end_tokens: Collection[int], markup: str) -> None:
        self._vocabulary = vocabulary
        spelled = [*vocabulary.spellings[:size], *[b""] * (size - len(vocabulary.spellings))]
        for tag, token in vocabulary.specials.items():
            if tag in markup and token < size:
                spelled[token] = tag.encode()
        self.special_token_ids = [token for token, text in enumerate(spelled) if not text or token in end_tokens]
        for token in self.special_token_ids:
            spelled[token] = SPECIAL + f"[{token}]".encode()
        self.tokens, self.eos_token_id = spelled, min(end_tokens)
        self._window = max(MIN_WINDOW_CHARACTERS, WINDOW_TOKENS * max(map(len, spelled)))

    def __call__(self, text: str) -> list[int]:
        """Tokenise the start of a text that a grammar forces. llguidance asks again when the reply has got that far.

        It asks on the engine's thread, several times for each reply, so the whole of a long text would stall the rest.
        """
        if len(text) <= self._window:
            return self.encode(text)
        return self.encode(text[: self._window])[:-CUT_TOKENS]  # the last ones depend on what was cut off

    def encode(self, text: str) -> list[int]:
        """Tokenise `text`, falling back to single-byte tokens if the usual ones would decode to something else."""
        tokens = self._vocabulary.encode(text)
        if b"".join(self.tokens[token] for token in tokens if token < len(self.tokens)) == text.encode():
            return tokens
        return [token for byte in text.encode() for token in self._vocabulary.by_spelling.get(bytes([byte]), ())[:1]]


class GrammarCompiler:
    """Compiles grammars for one model. Call it on a worker thread."""

    def __init__(self, vocabulary: Vocabulary, size: int, end_tokens: Collection[int], markup: str = "") -> None:
        """The special tokens that are part of `markup` count as text."""
        self._vocabulary, self._size, self._markup = vocabulary, size, markup
        self._end_tokens = sorted(token for token in end_tokens if token < size)
        self._tokenizer: tuple[LLTokenizer, _LlguidanceVocabulary] | None = None
        self._tokenizer_lock = threading.Lock()

    def compile(self, lark: str, opening: str = "") -> Grammar:
        """Raises `Unenforceable`, or ValueError if `opening` does not begin a text of the grammar."""
        tokenizer, spelled = self._get_tokenizer()
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise Unenforceable(_summary(matcher.get_error()))
        if warnings := matcher.get_grammar_warnings():
            raise Unenforceable(_summary(warnings[0]))
        tokens = spelled.encode(opening)
        if matcher.try_consume_tokens(tokens) < len(tokens):
            raise ValueError(opening)
        grammar = Grammar(matcher, self._size)
        grammar.forced([])  # here, and not on the engine's thread
        return grammar

    def _get_tokenizer(self) -> tuple[LLTokenizer, _LlguidanceVocabulary]:
        if not self._end_tokens:
            raise Unenforceable("the model has no token with which to end a reply")
        if not all(bytes([byte]) in self._vocabulary.by_spelling for byte in JSON_CHARACTERS):
            raise Unenforceable("the model's tokenizer cannot write JSON")
        with self._tokenizer_lock:
            if self._tokenizer is None:
                spelled = _LlguidanceVocabulary(self._vocabulary, self._size, self._end_tokens, self._markup)
                spelling = TokenizerWrapper(spelled)
                tokenizer = LLTokenizer(spelling, eos_token=self._end_tokens, slices=LLTokenizer.json_slices())
                self._tokenizer = tokenizer, spelled
            return self._tokenizer
