"""A pytest plugin. Triton reads this variable as it is imported, and transformers imports it."""

import os

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
