"""Finds the tokens that would complete or continue a word, for `bad_words` and `word_bias`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from warmchat.output.vocabulary import Vocabulary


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

    A positive bias also applies to the tokens before it, or the last would seldom be reached.
    """

    def __init__(self, biases: Mapping[str, float], vocabulary: Vocabulary) -> None:
        self._after: dict[tuple[int, ...], dict[int, float]] = {}
        for word, bias in biases.items():
            prefixes = set()
            for tokens in (tuple(vocabulary.encode(variant)) for variant in _variants(word)):
                if tokens:
                    prefixes.add(tokens)
                if bias > 0:
                    # A biased bare space would be sampled again and again, and the word never reached.
                    shorter = (tokens[:end] for end in range(1, len(tokens)))
                    prefixes.update(prefix for prefix in shorter if vocabulary.spell(prefix) != b" ")
            for *before, token in prefixes:
                next_biases = self._after.setdefault(tuple(before), {})
                next_biases[token] = next_biases.get(token, 0.0) + bias
        self.longest = max(map(len, self._after), default=0)  # the most tokens that precede a biased token

    def after(self, tokens: Sequence[int]) -> Iterator[tuple[int, float]]:
        """The tokens to bias after `tokens`, each with its bias."""
        for length in range(min(self.longest, len(tokens)) + 1):
            yield from self._after.get(tuple(tokens[len(tokens) - length :]), {}).items()
