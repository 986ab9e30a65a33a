"""Rebuilds transformers' `rope_parameters` from a GGUF's metadata and its tensors of RoPE factors."""

import math
from typing import Any

import numpy as np

from warmchat.models.weights.gguf.file import GgufFile

DEFAULT_THETA = 10000.0
ROUNDING = 1e-4  # more than float32 factors can be off by
LLAMA3_FACTORS = "rope_freqs.weight"
LONG_FACTORS, SHORT_FACTORS = "rope_factors_long.weight", "rope_factors_short.weight"
ROPE_TENSORS = (LLAMA3_FACTORS, LONG_FACTORS, SHORT_FACTORS)
YARN_KEYS = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}


def plain_rope(theta: float) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": theta}


def rope_parameters(file: GgufFile) -> dict[str, Any]:
    """For a model with sliding windows, these are the parameters of its layers with full attention."""
    theta = file.get("rope.freq_base", DEFAULT_THETA)
    return plain_rope(theta) | _scaling(file, theta)


def proportional_rope_by_layer_type(file: GgufFile) -> dict[str, Any]:
    """For a model whose full attention rotates only some frequencies. The file's factors divide the others away."""
    rotated_share = float((file.read_floats(LLAMA3_FACTORS) == 1).mean())
    full = rope_parameters(file.without(LLAMA3_FACTORS))
    return {
        "full_attention": full | {"rope_type": "proportional", "partial_rotary_factor": rotated_share},
        "sliding_attention": plain_rope(file.get("rope.freq_base_swa", DEFAULT_THETA)),
    }


def _scaling(file: GgufFile, theta: float) -> dict[str, Any]:
    if LLAMA3_FACTORS in file.tensors:
        return _llama3(file, theta)
    if LONG_FACTORS in file.tensors and SHORT_FACTORS in file.tensors:
        return _long_rope(file)
    kind = file.get("rope.scaling.type", "linear")
    factor = file.get("rope.scaling.factor") or file.get("rope.scale_linear") or 1.0  # the second is the older key
    if kind in ("none", "default", "") or (kind == "linear" and factor == 1):
        return {}
    if kind == "linear":
        return {"rope_type": "linear", "factor": factor}
    if kind == "yarn":
        return _yarn(file, factor)
    raise ValueError(f"its RoPE scaling is {kind!r:.40}: expected linear, yarn, or tensors of factors")


def _original_context(file: GgufFile) -> int:
    return int(file.get("rope.scaling.original_context_length") or file.require("context_length"))


def _yarn(file: GgufFile, factor: float) -> dict[str, Any]:
    parameters: dict[str, Any] = {"rope_type": "yarn", "factor": factor}
    parameters["original_max_position_embeddings"] = _original_context(file)
    for key, name in YARN_KEYS.items():
        if (value := file.get(f"rope.scaling.{key}")) is not None:
            parameters[name] = value
    if file.architecture == "olmo2" and (given := file.get("rope.scaling.attn_factor")):  # its older files' key
        parameters["attention_factor"] = given
    # The converter stores two settings under one key: YaRN's whole attention factor, which is 1 or more, and
    # `attn_factor`, which multiplies the usual factor so as to weaken it.
    if parameters.get("attention_factor", 1) < 1:
        parameters["attention_factor"] *= 1 + 0.1 * math.log(factor)
    if multiplier := file.get("rope.scaling.yarn_log_multiplier"):
        parameters |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    return parameters


def _long_rope(file: GgufFile) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "long_factor": file.read_floats(LONG_FACTORS).tolist(),
        "short_factor": file.read_floats(SHORT_FACTORS).tolist(),
        "factor": file.require("context_length") / _original_context(file),
        "attention_factor": file.get("rope.scaling.attn_factor", 1.0),
        "original_max_position_embeddings": _original_context(file),
    }


def _llama3(file: GgufFile, theta: float) -> dict[str, Any]:
    """The file has only what each frequency is divided by, so the settings that gave those divisors are solved for.

    Llama 3 keeps the high frequencies, divides the low ones by `factor`, and blends the two in between. The share that
    is kept is `(context * cycles - low) / (high - low)`, a straight line in the cycles a token. Only the ratios of
    those three settings matter, so `low` is taken as 1, which it is in Llama 3.
    """
    divisors = file.read_floats(LLAMA3_FACTORS).astype(np.float64)
    if (factor := float(divisors.max())) == 1:
        return {}
    cycles = theta ** -(np.arange(len(divisors)) / len(divisors)) / (2 * math.pi)
    kept = (factor / divisors - 1) / (factor - 1)
    blended = (kept > ROUNDING) & (kept < 1 - ROUNDING)
    if blended.sum() >= 2:
        slope, intercept = np.polyfit(cycles[blended], kept[blended], 1).tolist()
        if intercept < 0 and np.allclose(kept, np.clip(slope * cycles + intercept, 0, 1), atol=ROUNDING):
            return {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": 1.0,
                "high_freq_factor": round(1 - 1 / intercept, 4),
                "original_max_position_embeddings": round(-slope / intercept),
            }
    raise ValueError(f"its {LLAMA3_FACTORS} does not follow Llama 3's RoPE scaling")
