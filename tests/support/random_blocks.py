"""Makes up the tensors of a Q4_K_M file directly as blocks, which is far quicker than quantising random floats."""

import math
import re

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType

KEPT_AS_FLOATS = re.compile(r"norm|ffn_gate_inp|ssm_conv1d")
VALUES = re.compile(r"\.attn_(v|qkv|qkv_gate)\.")
WITHOUT_WHOLE_BLOCKS = {Type.Q4_K: Type.Q5_0, Type.Q6_K: Type.Q8_0}
# Where a block has its float16 scale, and the standard deviation of its weights at a scale of 1.
SCALES = {Type.Q4_K: (0, 4.61), Type.Q6_K: (208, 18.5), Type.Q5_0: (0, 9.25), Type.Q8_0: (0, 73.9)}
GROUP_SCALE = 8  # of each group in a block of Q4_K or Q6_K


def q4_k_m_type(name, tensors, head):
    """The type that llama.cpp's quantiser chooses. `tensors` are all the model's, in order."""
    shape = tensors[name].shape
    if len(shape) == 1 or KEPT_AS_FLOATS.search(name):
        return Type.F32
    if ".indexer." in name:  # it keeps the type that it was converted to
        return Type.BF16
    has_more_bits = name == head
    if VALUES.search(name):
        alike = list(filter(VALUES.search, tensors))
        alike.sort(key=_layer)
        has_more_bits = _gets_more_bits(alike.index(name), len(alike))
    elif ".ffn_down" in name:
        has_more_bits = _gets_more_bits(_layer(name), 1 + max(_layer(each) for each in tensors if "blk." in each))
    kind = Type.Q6_K if has_more_bits else Type.Q4_K
    return kind if shape[-1] % 256 == 0 else WITHOUT_WHOLE_BLOCKS[kind] if shape[-1] % 32 == 0 else Type.F32


def _layer(name):
    return int(name.split(".")[1])


def _gets_more_bits(index, count):
    """The first and the last eighth do, and every third of the others."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


def random_rows(kind, shape, spread, rng):
    """Uniform codes with a mean weight of zero. `spread` is the weights' standard deviation, or a column of them."""
    (weights, size), (at, unit) = gguf.GGML_QUANT_SIZES[kind], SCALES[kind]
    counts = math.prod(shape[:-1]), shape[-1] // weights
    blocks = rng.integers(256, size=(*counts, size), dtype=np.uint8)
    scales = rng.choice(np.float32([-1, 1]), counts) * spread / unit  # the signs cancel the codes' small offset

    def put(start, values):
        blocks[..., start : start + 2] = values.astype(np.float16)[..., None].view(np.uint8)

    if kind == Type.Q4_K:  # as 6-bit scales and minimums: four of each in the low bits, and four more in nibbles
        scales = np.abs(scales) / GROUP_SCALE
        blocks[..., 4:16] = [GROUP_SCALE] * 8 + [GROUP_SCALE * 0x11] * 4
        put(2, scales * 7.5)
    elif kind == Type.Q6_K:
        scales /= GROUP_SCALE
        blocks[..., 192:208] = GROUP_SCALE
    put(at, scales)
    return blocks
