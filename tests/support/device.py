"""Where Triton kernels run: on CUDA if there is any, or else under the interpreter."""

import importlib.util

import torch

from tests.support.needs import missing

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = ["float32", "float16", *["bfloat16"] * (DEVICE == "cuda")]  # the interpreter has no bfloat16
ERROR = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


def require_triton():
    if not importlib.util.find_spec("triton"):
        missing("Triton is not installed")
