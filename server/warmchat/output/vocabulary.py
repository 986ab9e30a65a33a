"""Maps tokens to the bytes that they add to a text, which are called their spellings."""

import json
import re
from collections.abc import Iterable
from functools import cached_property

import numpy as np
import xxhash
from numpy.typing import NDArray
from tokenizers import Tokenizer

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
CONTEXT_FREE_DECODERS = {"ByteFallback", "Fuse", "Metaspace", "Replace", "Strip"}  # but for a text's first token


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the rest as the characters from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + rank): byte for rank, byte in enumerate(others)}


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._special = {token for token, added in tokenizer.get_added_tokens_decoder().items() if added.special}
        decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
        stages = {stage.get("type") for stage in decoder.get("decoders", [decoder])}
        self._alphabet = _byte_level_alphabet() if "ByteLevel" in stages else None
        self._to_bytes = str.maketrans(self._alphabet or {})
        self._byte_fallback = "ByteFallback" in stages
        self._is_context_free = bool(self._alphabet) or stages <= CONTEXT_FREE_DECODERS
        self._known_spellings: dict[int, bytes] = {}

    @cached_property
    def spellings(self) -> list[bytes]:
        """Each token's bytes in the middle of a text. The first access is slow, so make it on a worker thread."""
        size = max(self._tokenizer.get_vocab().values()) + 1
        return [b"" if self.is_silent(token) else self._bytes_after(token, token) for token in range(size)]

    @cached_property
    def by_spelling(self) -> dict[bytes, list[int]]:
        tokens: dict[bytes, list[int]] = {}
        for token, spelling in enumerate(self.spellings):
            if spelling:
                tokens.setdefault(spelling, []).append(token)
        return tokens

    @cached_property
    def specials(self) -> dict[str, int]:
        return {self.label(token): token for token in self._special}

    def noise_keys(self, size: int) -> NDArray[np.int64]:
        """A different number for each of `size` tokens. Tokens of the same text get the same one in any vocabulary."""
        keys: dict[int, None] = {}
        for token in reversed(range(size)):  # so that a byte token, which comes early, gives way to its letter's
            key = xxhash.xxh3_64_intdigest(self._rough_spelling(token)) >> 2
            if key in keys:  # another token has the same text, or none
                key = xxhash.xxh3_64_intdigest(b"\xff%d" % token) >> 2
            keys[key] = None
        return np.fromiter(keys, np.int64, size)[::-1].copy()

    def spell(self, tokens: Iterable[int]) -> bytes:
        return b"".join(self.bytes_after(token, token) for token in tokens if token >= 0 and not self.is_silent(token))

    def encode(self, text: str) -> list[int]:
        """Tokenise `text` as in the middle of a text, without the leading space that SentencePiece adds."""
        if self._alphabet is None:
            lead, ids = self._ids("\n"), self._ids(f"\n{text}")
            if ids[: len(lead)] == lead:
                return ids[len(lead) :]
        return self._ids(text)

    def is_silent(self, token: int) -> bool:
        """Special tokens add no text, and neither do the unused ids that pad a model's vocabulary."""
        if token in self._known_spellings:
            return False
        return token in self._special or self._tokenizer.id_to_token(token) is None

    def bytes_after(self, previous: int | None, token: int) -> bytes:
        """What `token` adds after `previous`, or at the start of a text. Neither may be silent."""
        if previous is None or not self._is_context_free:
            return self._bytes_after(previous, token)
        if token not in self._known_spellings:
            self._known_spellings[token] = self._bytes_after(token, token)
        return self._known_spellings[token]

    def label(self, token: int) -> str:
        """A token as it reads in the middle of a text, for scores."""
        if self.is_silent(token):
            return self._tokenizer.id_to_token(token) or ""
        return self.bytes_after(token, token).decode(errors="backslashreplace")

    def _rough_spelling(self, token: int) -> bytes:
        """Its spelling under the usual decoders, found much faster than by decoding."""
        name: str | None = None if token in self._special else self._tokenizer.id_to_token(token)
        if name is None:
            return b""
        if self._alphabet:
            return name.translate(self._to_bytes).encode("latin-1", "backslashreplace")
        if match := BYTE_TOKEN.fullmatch(name):
            return bytes([int(match[1], 16)])
        return name.replace("\u2581", " ").encode()

    def _bytes_after(self, previous: int | None, token: int) -> bytes:
        name: str = self._tokenizer.id_to_token(token)
        if self._alphabet:
            spelled = all(character in self._alphabet for character in name)
            return bytes(self._alphabet[character] for character in name) if spelled else name.encode()
        if self._byte_fallback and (match := BYTE_TOKEN.fullmatch(name)):
            byte = int(match[1], 16)
            if previous is not None or byte >= 0x80:
                return bytes([byte])
        if previous is None:
            return self._decode([token]).encode()
        # Decoded alone, a token would lose its leading space.
        return self._decode([previous, token])[len(self._decode([previous])) :].encode()

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(tokens)
        return text
