"""Encrypts a page with AES-256-GCM, under a key that only its own text gives.

The key and the file's name are two one-way hashes of the page's digest, which covers the page's tokens, all tokens
before them and the identity's salt. No digest is ever stored, so a file neither opens itself nor leads to another.
"""

import hashlib
import secrets
from io import BufferedIOBase, RawIOBase

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from warmchat.cache.interface import Bytes

NONCE_BYTES, TAG_BYTES = 12, 16
OVERHEAD_BYTES = NONCE_BYTES + TAG_BYTES  # the nonce comes before the ciphertext, and the tag after it
# The library refuses to work in place. The ciphertext passes through a buffer that stays in the CPU's cache instead.
CHUNK_BYTES = 512 << 10
SLACK_BYTES = 15  # `update_into` wants its output this much longer than its input


def file_name(model_key: bytes, digest: bytes) -> str:
    return hashlib.blake2b(model_key + digest, digest_size=16, person=b"kv file name").hexdigest()


def file_key(model_key: bytes, digest: bytes) -> bytes:
    return hashlib.blake2b(model_key + digest, digest_size=32, person=b"kv file key").digest()


def write_encrypted(file: BufferedIOBase, key: bytes, header: bytes, data: Bytes) -> None:
    """Encrypt `data` into the file. `header` is only authenticated.

    The nonce is random, because one key may encrypt different bytes: two runs can round the same page's KV differently.
    """
    nonce = secrets.token_bytes(NONCE_BYTES)
    encryptor = Cipher(algorithms.AES(key), modes.GCM(nonce)).encryptor()
    encryptor.authenticate_additional_data(header)
    file.write(nonce)
    chunk = np.empty(min(len(data), CHUNK_BYTES) + SLACK_BYTES, np.uint8).data
    for start in range(0, len(data), CHUNK_BYTES):
        count = encryptor.update_into(data[start : start + CHUNK_BYTES].data, chunk)
        file.write(chunk[:count])
    file.write(encryptor.finalize() + encryptor.tag)


def read_encrypted(file: RawIOBase, key: bytes, header: bytes, size: int) -> Bytes | None:
    """The `size` bytes that `write_encrypted` was given. None if the key, the header or any of the file differs."""
    nonce = file.read(NONCE_BYTES) or b""
    if len(nonce) < NONCE_BYTES:
        return None
    decryptor = Cipher(algorithms.AES(key), modes.GCM(nonce)).decryptor()
    decryptor.authenticate_additional_data(header)
    data, chunk = np.empty(size + SLACK_BYTES, np.uint8), np.empty(min(size, CHUNK_BYTES), np.uint8).data
    done = 0
    while done < size:
        if not (count := file.readinto(chunk[: size - done])):
            return None
        done += decryptor.update_into(chunk[:count], data[done:].data)
    tag = file.read(TAG_BYTES) or b""
    if len(tag) < TAG_BYTES:
        return None
    try:
        decryptor.finalize_with_tag(tag)
    except InvalidTag:
        return None
    return data[:size]
