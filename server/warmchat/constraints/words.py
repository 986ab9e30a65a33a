"""Finds the tokens that would complete or continue a word, for `bad_words`, `word_bias` and DRY's breakers."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from warmchat.cache.types import common_prefix
from warmchat.output.vocabulary import Vocabulary
from warmchat.sampling.dry import LONGEST_BREAKER


def _variants(word: str) -> tuple[str, str]:
    return word.lstrip(" "), f" {word.lstrip(' ')}"


class WordEnds:
    """Covers every tokenisation of the words, because a model that is denied one will use another."""

    def __init__(self, words: Iterable[str], vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._after: dict[bytes, list[int]] = {}
        for spelling in {variant.encode() for word in words for variant in _variants(word)}:
            for cut in range(len(spelling)):
                if tokens := vocabulary.by_spelling.get(spelling[cut:]):
                    self._after.setdefault(spelling[:cut], []).extend(tokens)
        self.longest = max(map(len, self._after), default=0)  # the most bytes that precede a word's last token

    def after(self, tokens: Sequence[int]) -> Iterator[int]:
        """The tokens that would complete one of the words after `tokens`."""
        yield from self._after.get(b"", ())
        tail = b""
        for token in reversed(tokens):
            if len(tail := self._vocabulary.spell([token]) + tail) > self.longest:
                return
            if tail:
                yield from self._after.get(tail, ())


class WordBiases:
    """Biases each word's last token.

    A positive bias also applies to the tokens before it, or the last would seldom be reached. Token sequences are held
    as strings of one character for each token. Sorted, those with one prefix are neighbours, so no prefix is stored.
    """

    def __init__(self, biases: Mapping[str, float], vocabulary: Vocabulary) -> None:
        self._last_tokens: dict[str, dict[int, float]] = defaultdict(
            lambda: defaultdict(float)
        )  # by the tokens before them
        encouraged: list[tuple[str, float]] = []
        for word, bias in biases.items():
            variants = {tuple(vocabulary.encode(variant)) for variant in _variants(word)} - {()}
            spellings = list(map(_as_string, variants))
            if bias > 0:
                encouraged += [(spelling, bias) for spelling in spellings]
                if len(variants) == 2 and (shared := common_prefix(*map(list, variants))):  # it counts once
                    encouraged.append((spellings[0][:shared], -bias))
            else:
                for spelling in spellings:
                    self._last_tokens[spelling[:-1]][ord(spelling[-1])] += bias
        encouraged.sort()
        self._encouraged = [spelling for spelling, _ in encouraged]
        self._sums = [0.0, *itertools.accumulate(bias for _, bias in encouraged)]
        # A biased bare space would be sampled again and again, and the word never reached.
        self._first_tokens = [each for each in self._continuations("") if vocabulary.spell([each[0]]) != b" "]
        lengths = [*map(len, self._last_tokens), *(len(spelling) - 1 for spelling in self._encouraged)]
        self.longest = max(lengths, default=0)  # the most tokens that precede a biased token

    def after(self, tokens: Sequence[int]) -> Iterator[tuple[int, float]]:
        """The tokens to bias after `tokens`, each with its bias."""
        recent = _as_string(tokens[max(0, len(tokens) - self.longest) :])
        for start in range(len(recent) + 1):
            before = recent[start:]
            yield from self._continuations(before) if before else self._first_tokens
            if before in self._last_tokens:
                yield from self._last_tokens[before].items()

    def _continuations(self, before: str) -> Iterator[tuple[int, float]]:
        spellings = self._encouraged
        first = bisect.bisect_right(spellings, before)
        while first < len(spellings) and spellings[first].startswith(before):
            token = ord(spellings[first][len(before)])
            end = bisect.bisect_left(spellings, before + chr(token + 1), first)
            yield token, self._sums[end] - self._sums[first]
            first = end


class Breakers:
    """The texts across which DRY does not count a repeat. A token is looked at when it is first asked about."""

    def __init__(self, texts: Sequence[str], vocabulary: Vocabulary) -> None:
        self._vocabulary, self._spellings = vocabulary, [text.encode() for text in texts]
        # For each start of a breaker that a token may end with, the tokens of the rest.
        self._rests = [
            (text[:cut].encode(), vocabulary.encode(text[cut:])[: LONGEST_BREAKER - 1])
            for text in texts
            for cut in range(1, len(text))
        ]
        self._tails: dict[int, list[list[int]]] = {}

    def tails(self, token: int) -> list[list[int]]:
        """See `BreakerTails`."""
        if token not in self._tails:
            spelling = self._vocabulary.spell([token]) or self._vocabulary.label(token).encode()
            whole: list[list[int]] = [[]] if any(each in spelling for each in self._spellings) else []
            self._tails[token] = whole + [rest for start, rest in self._rests if spelling.endswith(start)]
        return self._tails[token]


def _as_string(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))
