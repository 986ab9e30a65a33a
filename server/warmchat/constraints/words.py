"""Finds the tokens that would complete a word, or carry it on."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from warmchat.output.vocabulary import Vocabulary


def _variants(word: str) -> tuple[str, str]:
    return word.lstrip(" "), f" {word.lstrip(' ')}"


class WordEnds:
    """Knows every way to spell the words in whole tokens, as a model that is denied one way takes another."""

    def __init__(self, words: Iterable[str], vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._after: dict[bytes, list[int]] = {}
        for spelling in {variant.encode() for word in words for variant in _variants(word)}:
            for cut in range(len(spelling)):
                if tokens := vocabulary.by_spelling.get(spelling[cut:]):
                    self._after.setdefault(spelling[:cut], []).extend(tokens)
        self.longest = max(map(len, self._after), default=0)  # bytes before a last token

    def after(self, tokens: Sequence[int]) -> Iterator[int]:
        yield from self._after.get(b"", ())
        tail = b""
        for token in reversed(tokens):
            if len(tail := self._vocabulary.spell([token]) + tail) > self.longest:
                return
            yield from self._after.get(tail, ()) if tail else ()


class WordBiases:
    """A word's bias falls on its last token. One above 0 also leads the way there, or it would seldom be reached."""

    def __init__(self, biases: Mapping[str, float], vocabulary: Vocabulary) -> None:
        self._after: dict[tuple[int, ...], dict[int, float]] = {}
        for word, bias in biases.items():
            steps = set()
            for tokens in (tuple(vocabulary.encode(variant)) for variant in _variants(word)):
                ends = range(1, len(tokens) + 1) if bias > 0 else [len(tokens)] if tokens else []
                # A bare space would win again and again, and never get to the word.
                steps |= {tokens[:end] for end in ends if end == len(tokens) or vocabulary.spell(tokens[:end]) != b" "}
            for *before, token in steps:
                own = self._after.setdefault(tuple(before), {})
                own[token] = own.get(token, 0.0) + bias
        self.longest = max(map(len, self._after), default=0)  # tokens before a last token

    def after(self, tokens: Sequence[int]) -> Iterator[tuple[int, float]]:
        for length in range(min(self.longest, len(tokens)) + 1):
            yield from self._after.get(tuple(tokens[len(tokens) - length :]), {}).items()
