"""The CUDA runners on tiny models, with no start-up check, so that the interpreter can run them too."""

import copy
import random

import numpy as np
import torch
from transformers import CONFIG_MAPPING

from tests.support.device import DEVICE
from tests.support.kernels import PLACE
from tests.support.models import ARCHITECTURES, VOCABULARY, save_tiny_model
from tests.support.needs import missing
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.spec.families import model_spec
from warmchat.runners.cuda.fused.model import FusedModel
from warmchat.runners.cuda.fused.runner import FusedCudaRunner
from warmchat.runners.cuda.fused.weights import Weights
from warmchat.runners.cuda.packed import PackedCudaRunner

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1}  # the interpreter's time goes by heads times tokens
# These tests also run on transformers 5.17, which agrees with later versions only for these values.
SAME_ON_OLD_TRANSFORMERS = {
    "gpt_oss": {"swiglu_alpha": 1.702, "swiglu_limit": 7.0},
    "granitemoehybrid": {"mamba_n_groups": 1},
    "nemotron_h": {"time_step_min": 1e-9},
}


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(4, VOCABULARY), k=count)


def with_parts(runner, parts):
    for part in parts:
        runner.switch(part, True)
    return runner


def fused_runner(checkpoint, precision="float32"):
    weights = Weights(checkpoint, model_spec(checkpoint.config), PLACE, getattr(torch, precision))
    model = FusedModel(weights, f"{weights.spec.head}.weight" not in checkpoint.tensor_files, lambda *_: None)
    return with_parts(FusedCudaRunner(model, DEVICE, precision), ("graphs", "sampling"))


def packed_runner(model, parts=("attention", "graphs", "sampling")):
    return with_parts(PackedCudaRunner(copy.deepcopy(model).to(DEVICE), DEVICE, "float32"), parts)


def save_small_model(folder, architecture, **changes):
    if architecture.split()[0] not in CONFIG_MAPPING:
        missing(f"this transformers has no {architecture}")
    changes = SMALL | SAME_ON_OLD_TRANSFORMERS.get(architecture.split()[0], {}) | changes
    if "indexer_budget" in ARCHITECTURES[architecture]:  # so that short prompts exceed it
        changes.setdefault("indexer_budget", 8)
    if "kv_lora_rank" in ARCHITECTURES[architecture]:  # transformers expands a latent to a key for every head
        changes["num_key_value_heads"] = changes["num_attention_heads"]
    return save_tiny_model(folder, architecture, **changes)


def tiny_runner(folder, architecture, *, is_fused=True, **changes):
    """transformers' model on the CPU, and a runner with every part that can apply."""
    model = save_small_model(folder, architecture, **changes)
    return model, fused_runner(Checkpoint(folder.name, folder)) if is_fused else packed_runner(model)


def check(model, prompt, turn, tolerance=5e-4):
    """The turn must have asked for logprobs."""
    assert turn.reason == "length"
    with torch.no_grad():
        logits = model(torch.tensor([prompt + turn.tokens]), use_cache=False).logits
    for row, choice in zip(logits[0, len(prompt) - 1 :].log_softmax(-1), turn.choices, strict=False):
        tokens, scores = zip(*choice.alternatives, strict=True)
        np.testing.assert_allclose(scores, row[list(tokens)], atol=tolerance)
