"""Products with each weight format, and with chosen experts, against float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.device import DEVICE, DTYPES, require_triton

require_triton()

from tests.support.formats import FORMATS, NARROW_TYPES, as_floats, format_named, random_matrix
from tests.support.kernels import PLACE, normal
from warmchat.runners.cuda.fused.embeddings import look_up
from warmchat.runners.cuda.matrix import joined, upload
from warmchat.runners.cuda.ops import matmul
from warmchat.runners.cuda.ops.matmul import Epilogue, Routing, multiply, multiply_experts

HALF = DTYPES[-1]
# Only the CPU's own quantiser rotates fewer than 8 bits.
KINDS = ["int8", "float32", *(name for name, format in FORMATS.items() if not (format.float_type or format.rotated))]
ACTIVATIONS = {
    "silu": lambda gate, up: torch.nn.functional.silu(gate) * up,
    "gelu_tanh": lambda gate, up: torch.nn.functional.gelu(gate, approximate="tanh") * up,
    "clamped_swiglu": lambda gate, up: (low := gate.clamp(max=1)) * (1.702 * low).sigmoid() * (up.clamp(-1, 1) + 1),
}


def scaled_matrix(kind, outputs, inputs):
    """As it is stored, on the device, and exactly."""
    stored = random_matrix(format_named(kind), outputs, inputs)
    return upload(stored, PLACE, getattr(torch, HALF)), as_floats(stored).double()


def check(actual, expected, is_requantised=False):
    """Scales and offsets are rounded to float16, and so are the weights on their way to a tensor core."""
    limit = 0.008 if is_requantised else 2 * torch.finfo(actual.dtype).eps
    assert ((actual.double().cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max() < limit


@pytest.mark.parametrize("rows", [1, 5, 70, matmul.MAX_ROWS_ON_CODES + 1])
@pytest.mark.parametrize("kind", KINDS)
def test_each_format_is_multiplied_as_it_is_stored(kind, rows):
    torch.manual_seed(0)
    matrix, exact = scaled_matrix(kind, 70, 768)
    inputs, bias = normal(rows, 768, dtype=HALF) / 16, normal(70, dtype=HALF)
    expected = inputs.double().cpu() @ exact.T + bias.double().cpu()
    check(multiply(inputs, matrix, bias), expected, FORMATS[kind].rotated)


@pytest.mark.parametrize(("activation", "outputs"), [(None, 24), ("silu", 12)])
def test_a_product_with_no_rows_reads_no_weights(monkeypatch, activation, outputs):
    matrix, inputs = scaled_matrix("4 bits", 24, 256)[0], normal(0, 256, dtype=HALF)
    monkeypatch.setattr(matmul, "kernels", None)
    assert multiply(inputs, matrix, epilogue=Epilogue(activation)).shape == (0, outputs)
    routing = Routing(2, torch.zeros((0, 1), dtype=torch.int32, device=DEVICE), None, None, None)
    assert multiply_experts(inputs, matrix, None, routing, Epilogue(activation)).shape == (0, outputs // 2)


@pytest.mark.parametrize("kind", ["4 bits", "4 bits with both steps", "4 bits with zero points", "levels with steps"])
def test_four_bits_stay_four_bits_on_the_device(kind):
    matrix, exact = scaled_matrix(kind, 16, 512)
    assert matrix.weights.nbytes == exact.numel() // 2 and matrix.factors.nbytes <= exact.numel() // 8


@pytest.mark.parametrize("kind", NARROW_TYPES)
def test_narrow_codes_are_multiplied_and_expanded(kind):
    torch.manual_seed(0)
    matrix, exact = scaled_matrix(kind, 10, 768)
    for rows in (1, 5):
        inputs = normal(rows, 768, dtype=HALF) / 16
        check(multiply(inputs, matrix), inputs.double().cpu() @ exact.T)
    check(matmul.expand(joined([matrix.rows([7, 2]), matrix]), inputs.dtype), exact[[7, 2, *range(10)]])


@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", "Q4_K", "Q5_0", "Q5_1", "Q5_K", "Q6_K", "IQ4_XS"])
def test_a_files_type_takes_little_more_on_the_device_and_as_much_as_was_planned(name):
    gguf = pytest.importorskip("gguf")
    block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    matrix, exact = scaled_matrix(name, 4, 512)
    size = sum(each.nbytes for each in (matrix.weights, matrix.factors, matrix.steps) if each is not None)
    assert size == exact.numel() * matrix.format.bits_per_weight / 8 < 1.15 * exact.numel() * block_bytes / block


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(("kind", "inputs"), [("4 bits", 96), ("4 bits", 4096 + 32), ("5 bits with offsets", 160)])
def test_inputs_that_do_not_fill_their_last_tile_and_come_in_another_order(kind, rows, inputs):
    order = np.random.default_rng(0).permutation(inputs)
    stored = replace(random_matrix(FORMATS[kind], 9, inputs), input_order=order)
    matrix, values = upload(stored, PLACE, getattr(torch, HALF)), normal(rows, inputs, dtype=HALF)
    check(multiply(values, matrix), values.double().cpu() @ stored.dequantise().double().T)
    tokens = torch.tensor([8, 2, 8], dtype=torch.int32, device=DEVICE)
    check(look_up(matrix, tokens, values.dtype), stored.dequantise().double()[[8, 2, 8]])


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("kind", ["float32", "4 bits"])
def test_an_activation_follows_its_product(kind, activation, rows):
    torch.manual_seed(0)
    matrix, exact = scaled_matrix(kind, 2 * 35, 256)
    inputs = normal(rows, 256, dtype=HALF) / (16 * exact.std().item())
    expected = ACTIVATIONS[activation](*(inputs.double().cpu() @ exact.T).chunk(2, dim=1))
    check(multiply(inputs, matrix, epilogue=Epilogue(activation, limit=1)), expected)


@pytest.mark.parametrize("is_grouped", [False, True])
@pytest.mark.parametrize("kind", ["float32", "4 bits", "levels with steps"])
def test_each_choice_goes_through_its_own_expert(kind, is_grouped):
    torch.manual_seed(0)
    tokens, experts = 21 if is_grouped else 2, 5
    matrix, exact = scaled_matrix(kind, experts * 24, 256)
    inputs, bias = normal(tokens, 256, dtype=HALF) / 16, normal(experts, 24, dtype="float32")
    choices = torch.tensor([[4, token % 3] for token in range(tokens)], dtype=torch.int32)  # none for expert 3
    counts = members = None
    if is_grouped:
        own = [(choices.flatten() == expert).nonzero().flatten().int() for expert in range(experts)]
        counts = torch.tensor(list(map(len, own)), dtype=torch.int32, device=DEVICE)
        members = torch.nn.utils.rnn.pad_sequence(own, batch_first=True).to(DEVICE)
    out = multiply_experts(inputs, matrix, bias, Routing(experts, choices.to(DEVICE), None, counts, members))
    products = torch.einsum("ti,tcoi->tco", inputs.double().cpu(), exact.view(experts, 24, -1)[choices])
    check(out, (products + bias.cpu()[choices]).flatten(0, 1))
