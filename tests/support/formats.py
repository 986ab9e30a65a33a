"""Random matrices in each weight format, and checkpoints made of them."""

import zlib
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from warmchat.models.checkpoint import Checkpoint
from warmchat.models.quantise.grids import load_grid
from warmchat.models.quantise.quantised import QuantisedMatrix, rotate
from warmchat.models.quantise.weight_format import INT8, WeightFormat, float_format

LEVELS = (0, 20, 45, 63, 79, 93, 106, 118, 128, 141, 153, 166, 181, 197, 217, 255)
TWO_STEPS = WeightFormat(4, 32, 256, has_scale_steps=True, has_offsets=True, has_offset_steps=True, step_bits=6)
FORMATS = {
    "int8": INT8,
    "8 bits": WeightFormat(8, 32, 32, zero=128),
    "4 bits": WeightFormat(4, 32, 32, zero=8),
    "5 bits with offsets": WeightFormat(5, 32, 32, has_offsets=True),
    "4 bits with both steps": TWO_STEPS,
    "5 bits with both steps, rotated": replace(TWO_STEPS, bits=5, rotated=True),
    "6 bits with signed steps": WeightFormat(6, 16, 256, zero=32, has_scale_steps=True),
    "levels with steps": WeightFormat(4, 32, 256, zero=128, levels=LEVELS, has_scale_steps=True),
    "4 bits with zero points": WeightFormat(4, 128, 128, has_offsets=True, has_offset_steps=True),
    **{name: float_format(name) for name in ("float16", "bfloat16", "float32")},
}
NARROW_TYPES = ("Q2_K", "Q3_K", "IQ1_M", "IQ2_XXS", "IQ3_S")  # of ggml's: between them, every path for narrow codes


def format_named(name):
    """One of FORMATS, or a ggml type's. The GPU's tests may run without the `gguf` package, and then skip those."""
    if name in FORMATS:
        return FORMATS[name]
    kind = pytest.importorskip("gguf").GGMLQuantizationType[name]
    from warmchat.models.weights.gguf.blocks import NATIVE_TYPES

    return NATIVE_TYPES[kind].format


def random_matrix(format, outputs, inputs, seed=0):
    """Its first two outputs have the format's lowest and highest code throughout, with its extreme steps."""
    rng = np.random.default_rng(seed)
    if format.float_type:
        return torch.from_numpy(rng.normal(size=(outputs, inputs))).to(getattr(torch, format.float_type))
    codes = rng.integers(2**format.bits, size=(outputs, inputs), dtype=np.uint8)
    codes[0], codes[1] = 0, 2**format.bits - 1
    if format.grid:
        codes = grid_codes(format, codes, rng)

    def halves():
        return rng.normal(scale=0.01, size=(outputs, inputs // format.block)).astype(np.float16)

    def steps(is_present):
        if not is_present:
            return None
        values = rng.choice(np.array(format.steps, np.int8), (outputs, inputs // format.group))
        values[:2, ::2], values[:2, 1::2] = format.steps[0], format.steps[-1]
        return values

    offsets = halves() if format.has_offsets else None
    return QuantisedMatrix(
        format, codes, halves(), steps(format.has_scale_steps), offsets, steps(format.has_offset_steps)
    )


def grid_codes(format, codes, rng):
    """Random entries of the grid, with the top bits of these codes."""
    grid, top_bit = load_grid(format.grid), 1 << format.bits - 1
    entries = codes.reshape(-1, grid.width)
    top_bits = (entries[:, :1] if grid.shares_top_bit else entries) & top_bit
    return (rng.choice(grid.entries, len(entries)) | top_bits).reshape(codes.shape)


def as_floats(matrix):
    return matrix.dequantise() if isinstance(matrix, QuantisedMatrix) else matrix.float()


def round_activations(matrix, values):
    """What the kernels make of a matrix's inputs, [token, input], in plain torch."""
    if not isinstance(matrix, QuantisedMatrix):
        return values
    turn = rotate if matrix.format.rotated else torch.clone  # the rotation is its own inverse
    order = torch.arange(values.shape[1]) if matrix.input_order is None else torch.from_numpy(matrix.input_order)
    blocks = turn(values[:, order]).unflatten(1, (-1, matrix.format.block))
    scales = (blocks.abs().amax(-1, keepdim=True) + 1e-20) / 127  # the padding token is all zeros
    return turn(((blocks / scales).round() * scales).flatten(1))[:, order.argsort()]


@torch.no_grad()
def simulate(model, read_matrix):
    """Change a transformers model to compute as the kernels should, which shows how much error a format must cause."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            matrix = read_matrix(f"{name}.weight")
            module.weight = torch.nn.Parameter(as_floats(matrix))
            module.register_forward_pre_hook(lambda _, args, matrix=matrix: round_activations(matrix, args[0][0])[None])
    return model


@dataclass(frozen=True)
class RandomlyQuantised(Checkpoint):
    """Each matrix but the embeddings is replaced by a random one. Its name picks one of `formats`."""

    formats: tuple = ()
    has_input_orders: bool = False

    @property
    def quantisation(self):
        return "random"

    def stored(self, name):
        tensor, seed = super().tensor(name), zlib.crc32(name.encode())
        if tensor.ndim == 1 or "embed_tokens" in name:
            return tensor
        matrix = random_matrix(self.formats[seed % len(self.formats)], len(tensor) + 2, tensor.shape[1], seed)
        factor = tensor.shape[1] ** -0.5 / as_floats(matrix)[2:].std().item()
        if not isinstance(matrix, QuantisedMatrix):
            return matrix[2:] * factor
        order = np.random.default_rng(seed).permutation(tensor.shape[1]) if self.has_input_orders else None
        offsets = None if matrix.offsets is None else matrix.offsets * factor
        return replace(matrix, scales=matrix.scales * factor, offsets=offsets, input_order=order).rows(slice(2, None))

    def tensor(self, name):
        return as_floats(self.stored(name))

    def table_rows(self, name, rows):
        return self.tensor(name)[rows]
