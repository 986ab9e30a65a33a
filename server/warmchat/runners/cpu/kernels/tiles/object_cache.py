"""Keeps generated machine code on disk, in the folder where Numba keeps its own."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import numba
import xxhash
from llvmlite import binding

from warmchat.runners.cpu.kernels.jit import SOURCE_DIGEST

CHECKSUM_BYTES = 8  # which a file begins with, as damaged code would crash the server or give wrong results


def cached_object(facts: object, compile_object: Callable[[], bytes]) -> bytes:
    """The `repr` of `facts` must hold all that decides the code, besides the kernels' source and LLVM's version."""
    key = xxhash.xxh3_128_hexdigest(repr((facts, SOURCE_DIGEST, binding.llvm_version_info)).encode())
    path = cache_folder() / f"tiles-{key}.o"
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:CHECKSUM_BYTES] == xxhash.xxh3_64_digest(code := stored[CHECKSUM_BYTES:]):
            return code
    code, partial = compile_object(), path.with_suffix(f".{uuid4().hex}")
    try:
        partial.write_bytes(xxhash.xxh3_64_digest(code) + code)
        partial.replace(path)
    except OSError:  # the disk is full or read-only, so the next start compiles again
        with suppress(OSError):
            partial.unlink()
    return code


def cache_folder() -> Path:
    """Numba chooses it: NUMBA_CACHE_DIR, or beside the source, or the user's cache if that is read-only."""
    return Path(numba.njit(cache=True)(cache_folder).stats.cache_path)
