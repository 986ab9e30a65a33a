"""Encodes a large frame or body piece by piece, so that it is never whole in memory and no piece takes long."""

from collections.abc import AsyncIterator, Iterator
from functools import partial

import msgpack

from warmchat.protocol.codecs import Codec, Frame
from warmchat.protocol.json_parts import json_parts
from warmchat.workers import Workers

PIECE_BYTES = 256 << 10


def _msgpack_parts(frame: Frame) -> Iterator[bytes]:
    packer = msgpack.Packer()
    yield packer.pack_map_header(len(frame))
    for name, value in frame.items():
        yield packer.pack(name)
        if isinstance(value, list):
            yield packer.pack_array_header(len(value))
            yield from map(msgpack.packb, value)
        else:
            yield msgpack.packb(value)


def _take(parts: Iterator[bytes]) -> bytearray:
    taken = bytearray()
    for part in parts:
        taken += part
        if len(taken) >= PIECE_BYTES:
            break
    return taken


async def in_pieces(frame: Frame, codec: Codec, workers: Workers, owner: str) -> AsyncIterator[bytes]:
    """The bytes of `codec.encode(frame)`. The frame must not change meanwhile."""
    parts = _msgpack_parts(frame) if codec.binary else map(str.encode, json_parts(frame))
    while taken := await workers.run(owner, partial(_take, parts)):
        for start in range(0, len(taken), PIECE_BYTES):
            yield bytes(taken[start : start + PIECE_BYTES])
