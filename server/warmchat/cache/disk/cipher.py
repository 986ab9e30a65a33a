"""Encrypts a page with AES-256-GCM, under a key that only its own text gives.

The key and the file's name are two one-way hashes of the page's digest, which covers the page's tokens, all tokens
before them and the identity's salt. No digest is ever stored, so a file neither opens itself nor leads to another.
"""

import hashlib
import secrets
from io import BufferedIOBase, RawIOBase

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM  # unlike `Cipher`, it releases the GIL

from warmchat.cache.types import Bytes

NONCE_BYTES, TAG_BYTES = 12, 16
OVERHEAD_BYTES = NONCE_BYTES + TAG_BYTES  # the nonce comes before the ciphertext, and the tag after it


def file_name(model_key: bytes, digest: bytes) -> str:
    return hashlib.blake2b(model_key + digest, digest_size=16, person=b"kv file name").hexdigest()


def file_key(model_key: bytes, digest: bytes) -> bytes:
    return hashlib.blake2b(model_key + digest, digest_size=32, person=b"kv file key").digest()


def write_encrypted(file: BufferedIOBase, key: bytes, header: bytes, data: Bytes) -> None:
    """Encrypt `data` into the file. `header` is only authenticated.

    The nonce is random, because one key may encrypt different bytes: two runs can round the same page's KV differently.
    """
    nonce, sealed = secrets.token_bytes(NONCE_BYTES), np.empty(len(data) + TAG_BYTES, np.uint8).data
    AESGCM(key).encrypt_into(nonce, data.data, header, sealed)
    file.write(nonce)
    file.write(sealed)


def read_encrypted(file: RawIOBase, key: bytes, header: bytes, into: Bytes) -> bool:
    """Decrypt what `write_encrypted` wrote, and return False if the key, the header or any of the file differs."""
    sealed = np.empty(OVERHEAD_BYTES + len(into), np.uint8).data
    if file.readinto(sealed) != len(sealed):
        return False
    try:
        AESGCM(key).decrypt_into(sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], header, into.data)
    except InvalidTag:
        into[:] = 0  # random bytes would include NaNs, which spoil even the positions that attention masks
        return False
    return True
