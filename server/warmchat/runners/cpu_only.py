"""Finds out, where that needs no torch, that a model will run on the CPU."""

import ctypes
import sys
from contextlib import suppress
from importlib import metadata


def is_surely_cpu(device: str) -> bool:
    """`device` is the value of `--device`. Only torch can say that `auto` is a GPU."""
    if device != "auto":
        return device == "cpu"
    if "torch" in sys.modules:
        return not sys.modules["torch"].cuda.is_available()
    if "rocm" in (version := metadata.version("torch")):
        return False
    with suppress(OSError):  # there is no driver
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        return version.endswith("+cpu")
    return True
