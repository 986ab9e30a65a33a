"""FP8 checkpoints, whose weights are widened as they are read. Their scales for activations and KV are not needed."""

from typing import Any

import torch

from warmchat.errors import StartupError
from warmchat.models.weights import modelopt
from warmchat.models.weights.config import ModelConfig
from warmchat.models.weights.prequantised.scheme import quantised_weights
from warmchat.models.weights.safetensors import SafetensorsReader

LABEL = "fp8"
ALGORITHMS = {"FP8", "FP8_PER_CHANNEL_PER_TOKEN"}  # ModelOpt's names
WEIGHT_SCALES = ("_scale_inv", "_scale")  # endings of a weight's name; both kinds multiply the weight
OTHER_SCALES = (".input_scale", ".output_scale", "activation_scale", ".k_scale", ".v_scale", ".kv_scale")


class Fp8Reader(SafetensorsReader):
    def _plain_name(self, key: str) -> str | None:
        scales_weight = any(
            key.endswith(ending) and key.removesuffix(ending) in self._paths for ending in WEIGHT_SCALES
        )
        return None if scales_weight or key.endswith(OTHER_SCALES) else key

    def _estimate_bytes(self) -> int:
        skeleton = self.config.skeleton
        return 2 * skeleton.parameters - quantised_weights(skeleton)

    def _widen(self, key: str, weights: torch.Tensor) -> torch.Tensor:
        for scales in (key + ending for ending in WEIGHT_SCALES):
            if scales in self._paths:
                return _scaled(key, weights, self._read_key(scales), _block(self.config.quantization_config))
        return super()._widen(key, weights)


def is_used_by(config: ModelConfig) -> bool:
    settings = config.quantization_config
    if not isinstance(settings, dict):
        return False
    method = settings.get("quant_method")
    if method == "compressed-tensors" and not settings.get("transform_config"):
        kinds = {(weights.get("type"), weights.get("num_bits")) for weights in weight_settings(settings)}
        return kinds == {("float", 8)}
    return modelopt.algorithms(settings) <= ALGORITHMS if method == modelopt.METHOD else method in ("fp8", "fbgemm_fp8")


def _scaled(name: str, weights: torch.Tensor, scales: torch.Tensor, block: list[int]) -> torch.Tensor:
    """In float32. There is one scale for the matrix, one for each output, or one for each block of weights."""
    scales = scales.float().reshape(*scales.shape, *[1] * (weights.ndim - scales.ndim))
    for axis, size in zip((-2, -1), block, strict=False):
        if scales.shape[axis] == -(-weights.shape[axis] // size):
            scales = scales.repeat_interleave(size, dim=axis).narrow(axis, 0, weights.shape[axis])
    fits = all(own in (1, size) for own, size in zip(scales.shape, weights.shape, strict=False))
    if scales.ndim != weights.ndim or not fits:
        raise StartupError(f"the FP8 scales of {name} do not fit its shape, {tuple(weights.shape)}")
    return weights.float().mul_(scales)


def weight_settings(settings: dict[str, Any]) -> list[dict[str, Any]]:
    groups = settings.get("config_groups")
    found = [group.get("weights") for group in groups.values()] if isinstance(groups, dict) else []
    return [weights for weights in found if isinstance(weights, dict)]


def _block(settings: dict[str, Any]) -> list[int]:
    """A block's outputs and inputs. Empty if the scales are not by block."""
    sizes = [settings.get("weight_block_size"), *(each.get("block_structure") for each in weight_settings(settings))]
    return next(filter(None, sizes), [])
