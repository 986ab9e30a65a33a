"""What a config's `quantization_config` says about how the weights are stored."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from warmchat.errors import Unsuitable, first_line
from warmchat.models.reference.skeleton import Skeleton
from warmchat.models.weights import modelopt

GPTQ, AWQ, COMPRESSED_TENSORS = "gptq", "awq", "compressed-tensors"
PER_CHANNEL = -1  # the group size that gives each output one scale
GROUP_MULTIPLE = 16
BITS = {GPTQ: (2, 3, 4, 8), AWQ: (4,), COMPRESSED_TENSORS: (4, 8)}
WORD_BITS = {"int8": 8, "int16": 16, "int32": 32}  # by GPTQ's `pack_dtype`


@dataclass(frozen=True)
class Scheme:
    """Modules may differ in bits and group size. The shapes of a module's tensors tell which it has."""

    method: str
    bits: tuple[int, ...]  # the first is that of most modules
    group_sizes: tuple[int, ...]  # likewise
    is_symmetric: bool
    stores_zeros_less_one: bool = False  # GPTQ's first format
    word_bits: int = 32  # the width of the integers that the codes are packed into
    float_modules: tuple[re.Pattern[str], ...] = ()  # they match the names of modules that were not quantised

    @property
    def label(self) -> str:
        return f"{self.method}-int{self.bits[0]}"

    def estimate_bytes(self, skeleton: Skeleton) -> int:
        """The size of the weight files, taking whatever is not quantised to be in a 16-bit float type."""
        quantised = quantised_weights(skeleton, self.float_modules)
        bits, group_size = self.bits[0], self.group_sizes[0]
        scale_and_zero_bits = 0 if group_size == PER_CHANNEL else (16 + bits) / group_size
        return int(quantised * (bits + scale_and_zero_bits) / 8) + 2 * (skeleton.parameters - quantised)


def quantised_weights(skeleton: Skeleton, float_modules: Sequence[re.Pattern[str]] = ()) -> int:
    """How many weights a quantiser takes: those of experts and linear layers, but for the head and `float_modules`."""
    return sum(
        skeleton.size(name)
        for name in (skeleton.linear | skeleton.experts) - {skeleton.head}
        if not any(pattern.match(name.removesuffix(".weight")) for pattern in float_modules)
    )


def module_pattern(target: str) -> re.Pattern[str]:
    """compressed-tensors names modules exactly, or by a regular expression."""
    return re.compile(target[3:] if target.startswith("re:") else f"{re.escape(target)}$")


def read_scheme(settings: Any) -> Scheme:
    """Raises `Unsuitable` if the weights cannot be read. Its message completes "the model is quantised with ..."."""
    readers = {GPTQ: _gptq, AWQ: _awq, COMPRESSED_TENSORS: _compressed_tensors}
    try:
        method = settings.get("quant_method") or "an unnamed method"
        if method == modelopt.METHOD:
            raise Unsuitable(f"ModelOpt's {' and '.join(sorted(modelopt.algorithms(settings)))}")
        if method not in readers:
            raise Unsuitable(method)
        scheme = readers[method](settings)
    except (LookupError, AttributeError, TypeError, re.error) as error:
        raise Unsuitable(f"settings that cannot be read ({type(error).__name__}: {first_line(error)})") from error
    for bits in scheme.bits:
        if not isinstance(bits, int) or bits not in BITS[method]:
            raise Unsuitable(f"{method} at {bits} bits")
    for size in scheme.group_sizes:
        if not isinstance(size, int) or (size != PER_CHANNEL and (size <= 0 or size % GROUP_MULTIPLE)):
            raise Unsuitable(f"{method} in groups of {size}")
    return scheme


def _gptq(settings: Mapping[str, Any]) -> Scheme:
    layout = (settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if settings.get("is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2", "gptq_p"):
        raise Unsuitable(f"gptq in the {layout} format")
    if settings.get("rotation"):
        raise Unsuitable("gptq after a rotation")
    # `dynamic` maps patterns of module names to other settings. A pattern that starts with "-:" skips its modules.
    dynamic = settings.get("dynamic") or {}
    variants = [settings, *({**settings, **changes} for changes in dynamic.values() if changes)]
    bits, word = tuple(each["bits"] for each in variants), settings.get("pack_dtype") or "int32"
    if word not in WORD_BITS or (word != "int32" and 3 in bits):
        raise Unsuitable(f"gptq packed in {word}")
    if layout == "gptq_p" and 3 in bits:  # it splits such codes into bit planes; at 2, 4 and 8 bits it equals gptq_v2
        raise Unsuitable("gptq at 3 bits in the gptq_p format")
    return Scheme(
        GPTQ,
        bits=bits,
        group_sizes=tuple(each.get("group_size", 128) for each in variants),
        is_symmetric=settings.get("sym", True),
        stores_zeros_less_one=layout == "gptq",
        word_bits=WORD_BITS[word],
        float_modules=tuple(re.compile(pattern[2:]) for pattern in dynamic if pattern.startswith("-:")),
    )


def _awq(settings: Mapping[str, Any]) -> Scheme:
    layout = (settings.get("version") or settings.get("format") or "gemm").lower()
    if settings.get("backend") == "llm-awq":
        layout = "llm-awq"
    if layout != "gemm":
        raise Unsuitable(f"awq in the {layout} format")
    return Scheme(
        AWQ,
        bits=(settings.get("bits", 4),),
        group_sizes=(settings.get("group_size", 128),),
        is_symmetric=not settings.get("zero_point", True),
        float_modules=tuple(
            re.compile(f".*{re.escape(part)}") for part in settings.get("modules_to_not_convert") or ()
        ),
    )


def _compressed_tensors(settings: Mapping[str, Any]) -> Scheme:
    """A `kv_cache_scheme` is ignored: the KV cache is kept more exactly than it asks."""
    if settings.get("transform_config"):
        raise Unsuitable("compressed-tensors with transforms")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise Unsuitable("compressed-tensors in a sparse format")
    groups = list(settings["config_groups"].values())
    for group in groups:
        if (layout := group.get("format") or settings["format"]) != "pack-quantized":
            raise Unsuitable(f"compressed-tensors in the {layout} format")
        if group.get("input_activations") or group.get("output_activations"):
            raise Unsuitable("compressed-tensors with quantised activations")
        if (kind := group["weights"].get("type", "int")) != "int":
            raise Unsuitable(f"compressed-tensors with {kind} weights")
        if (strategy := group["weights"].get("strategy")) not in ("group", "channel"):
            raise Unsuitable(f"compressed-tensors with the {strategy} strategy")
    if not (weights := [group["weights"] for group in groups]):
        raise Unsuitable("compressed-tensors with no config_groups")
    return Scheme(
        COMPRESSED_TENSORS,
        bits=tuple(each["num_bits"] for each in weights),
        group_sizes=tuple(each["group_size"] if each["strategy"] == "group" else PER_CHANNEL for each in weights),
        is_symmetric=all(each.get("symmetric", True) for each in weights),
        float_modules=tuple(map(module_pattern, settings.get("ignore") or ())),
    )
