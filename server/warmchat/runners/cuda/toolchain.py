"""Whether Triton can run here. It builds a Python extension in C when it first launches a kernel."""

import os
import shutil
import subprocess
import sysconfig
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec


def triton_obstacle() -> str | None:
    """What is missing, with the remedy. The compiler and the headers are looked for as in `triton.runtime.build`."""
    if find_spec("triton") is None:
        return "Triton is not installed"
    named = os.environ.get("CC")
    compiler = shutil.which("gcc") or shutil.which("clang") if named is None else shutil.which(named)
    remedy = f"on Debian or Ubuntu, apt install gcc libc6-dev python{sysconfig.get_python_version()}-dev"
    if not compiler and named is not None:
        return f"Triton needs a C compiler, and CC={named!r} is not a program: correct it or unset it"
    if not compiler:
        return f"Triton needs a C compiler and Python.h, and there is no gcc or clang: {remedy}"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # the former is Debian's own
    if not _finds_headers(compiler, sysconfig.get_paths(scheme=scheme)["include"]):
        return f"Triton needs Python.h and the C library's headers, and {compiler} cannot include them: {remedy}"
    return None


@cache
def _finds_headers(compiler: str, folder: str) -> bool:
    command = [compiler, "-E", f"-I{folder}", "-x", "c", "-"]
    try:
        return subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True).returncode == 0
    except OSError:
        return False


def keep_torch_off_triton() -> None:
    """Switch off the operators that newer versions of torch run in Triton, such as an outer product in `bmm`."""
    with suppress(ImportError):
        operators = import_module("torch.backends.python_native").triton
        if operators.enabled:
            operators.disable()
