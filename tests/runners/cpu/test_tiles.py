"""The matmul's generated code, in every weight format and on every instruction set, whatever this CPU has."""

import ctypes
import platform
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from llvmlite import binding, ir

from tests.support.formats import FORMATS, NARROW_TYPES, as_floats, format_named, random_matrix
from warmchat.runners.cpu.kernels.jit import I8, I32
from warmchat.runners.cpu.kernels.target import HOST, X86, Cpu
from warmchat.runners.cpu.kernels.tiles import compiler, dot, grid
from warmchat.runners.cpu.kernels.tiles.emit import vector
from warmchat.runners.cpu.kernels.tiles.instruction_sets import INSTRUCTION_SETS
from warmchat.runners.cpu.kernels.tiles.layout import BlockLayout
from warmchat.runners.cpu.panels import pack_matrix

OUTPUTS, INPUTS, ROWS = 32, 512, 8
BY_NAME = {each.name: each for each in INSTRUCTION_SETS}
ARM = BY_NAME["Arm sdot"]
X86_SETS = [each for each in INSTRUCTION_SETS if "avx2" in each.needs]


def cpu_with(instructions, triple=HOST.triple):
    """One that has these features and no others."""
    cpu = Cpu(triple, "", ",".join(f"+{name}" for name in instructions.needs))
    assert cpu.instructions == instructions
    return cpu


def host_has(instructions):
    return all(f"+{name}" in HOST.features.split(",") for name in instructions.needs)


def activations():
    """Among them are the rows that give the largest sums, and one of zeros."""
    rows = np.random.default_rng(1).normal(size=(ROWS, INPUTS)).astype(np.float32)
    rows[1], rows[2], rows[5] = 3, -3, 0
    return rows


def call(address, *arguments):
    integers = [each.ctypes.data if isinstance(each, np.ndarray) else int(each) for each in arguments]
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(integers))(address)(*integers)


def multiply(engine, layout, height, is_expanded=False):
    """The test matrix times `activations`, in tiles of this many rows."""
    blocks, rows = INPUTS // layout.format.block, activations()
    panels = pack_matrix(random_matrix(layout.format, OUTPUTS, INPUTS), layout.panel).reshape(
        OUTPUTS // layout.panel, -1
    )
    records = np.zeros(blocks * layout.instructions.rows * layout.record_bytes, np.uint8)
    tiles = np.full((len(panels), ROWS, layout.panel), np.nan, np.float32)
    for first in range(0, ROWS, height):
        for index, row in enumerate(chunk := rows[first : first + height]):
            call(engine.get_function_address("prepare"), row, blocks, records[index * layout.record_bytes :])
        for weights, tile in zip(panels, tiles, strict=True):
            expanded = (
                np.zeros(blocks * layout.expanded_bytes, np.uint8) if is_expanded and layout.expanded_bytes else 0
            )
            if np.ndim(expanded):
                call(engine.get_function_address("expand"), weights, blocks, expanded)
            arguments = len(chunk), records, weights, blocks, 0, 64, tile[first:], expanded
            call(engine.get_function_address("tile"), *arguments)
    return np.hstack(tiles)


def on_this_cpu(format):
    layout = BlockLayout(format, HOST.instructions)
    return multiply(compiler._engine(layout, HOST), layout, HOST.instructions.rows)


@pytest.fixture(params=[*FORMATS, *NARROW_TYPES])
def format(request):
    return format_named(request.param)


def test_the_product_is_that_of_the_dequantised_matrix(format):
    weights, rows = as_floats(random_matrix(format, OUTPUTS, INPUTS)).double().numpy(), activations()
    typical = np.linalg.norm(rows, axis=1)[:, None] * np.linalg.norm(weights, axis=1) / INPUTS**0.5
    assert (np.abs(on_this_cpu(format) - rows @ weights.T) <= (1e-4 if format.float_type else 0.04) * typical).all()


@pytest.mark.parametrize("instructions", [*filter(host_has, INSTRUCTION_SETS)], ids=lambda each: each.name)
def test_neither_the_instruction_set_nor_the_tiles_height_changes_a_bit(format, instructions):
    # Without these two features, LLVM calls its run-time library for float16 and for fused multiply-adds.
    cpu = Cpu(HOST.triple, "", "+fma,+f16c") if instructions.dot == "portable" and X86 else cpu_with(instructions)
    layout, expected = BlockLayout(format, instructions), on_this_cpu(format)
    for height in range(1, instructions.rows + 1):
        assert (multiply(compiler._engine(layout, cpu), layout, height) == expected).all()
    assert (multiply(compiler._engine(layout, cpu), layout, instructions.rows, is_expanded=True) == expected).all()


def spelled_out(builder, name, result, *arguments):
    """An x86 intrinsic as plain IR, from its definition in Intel's manual."""
    count = result.count * result.element.width // 8
    if "pshuf.b" in name:
        table, codes = arguments
        for lane in range(count):
            index = builder.add(builder.zext(builder.extract_element(codes, I32(lane)), I32), I32(lane // 16 * 16))
            codes = builder.insert_element(codes, builder.extract_element(table, index), I32(lane))
        return codes
    if "vpermi2var" in name:
        low, indices, high = arguments
        table = builder.pick(low, range(2 * result.count), high)
        for lane in range(result.count):
            index = builder.and_(builder.extract_element(indices, I32(lane)), result.element(table.type.count - 1))
            indices = builder.insert_element(indices, builder.extract_element(table, index), I32(lane))
        return indices
    *total, left, right = arguments
    if "vpdpbusd" in name:
        left, right = (builder.bitcast(each, vector(I8, count)) for each in (left, right))
    wide = vector(I32, left.type.count)
    products = builder.mul(
        (builder.zext if left.type.element == I8 else builder.sext)(left, wide), builder.sext(right, wide)
    )
    terms = wide.count // result.count
    total = total[0] if total else ir.Constant(vector(I32, result.count), None)
    for first in range(terms):
        total = builder.add(total, builder.pick(products, range(first, wide.count, terms)))
    return builder.trunc(total, result)


@pytest.mark.parametrize("instructions", [each for each in X86_SETS if not host_has(each)], ids=lambda each: each.name)
@pytest.mark.long
def test_an_x86_variant_that_this_cpu_lacks_compiles_and_is_right_by_its_instructions_definitions(
    format, instructions, monkeypatch
):
    layout = BlockLayout(format, replace(instructions, rows=2))  # each further height takes time to compile
    machine = compiler.target_machine(cpu_with(instructions, "x86_64-linux"))
    assembly = machine.emit_assembly(compiler.build_module(layout, machine))
    assert ("vfmadd" if format.float_type else "vpmaddwd" if layout.is_wide else instructions.dot) in assembly
    assert ("%zmm" in assembly) == (instructions.lanes == 16)
    for module in (dot, grid):
        monkeypatch.setattr(module, "call", spelled_out)
    machine = compiler.target_machine(HOST)
    engine = binding.create_mcjit_compiler(compiler.build_module(layout, machine), machine)
    engine.finalize_object()
    monkeypatch.undo()
    assert (multiply(engine, layout, 2) == on_this_cpu(format)).all()


def arm_program(layout, height):
    """Assembly that multiplies `rows` by each of `panels`, and writes the tiles to standard output."""
    blocks, panels = INPUTS // layout.format.block, OUTPUTS // layout.panel
    lines = [".global _start", "_start:"]

    def invoke(instruction, *arguments):
        lines.extend([*(f"ldr x{index}, ={each}" for index, each in enumerate(arguments)), instruction])

    for row in range(height):
        invoke("bl prepare", f"rows+{4 * INPUTS * row}", blocks, f"records+{row * layout.record_bytes}")
    for panel in range(panels):
        invoke("bl tile", height, "records", f"panels+{panel * blocks * layout.block_bytes}", blocks, 0, 64, "out", 0)
        invoke("mov x8, 64; svc 0", 1, "out", 4 * height * layout.panel)  # write
    invoke("mov x8, 93; svc 0", 0)  # exit
    data = ['rows: .incbin "rows"', 'panels: .incbin "panels"', "records: .skip 65536", "out: .skip 4096"]
    return "\n".join([*lines, ".data", ".balign 64", *data, ""])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="an Arm machine runs this code in the other tests")
@pytest.mark.skipif(not all(map(shutil.which, ["qemu-aarch64", "aarch64-linux-gnu-ld"])), reason="needs qemu-user")
def test_the_arm_code_gives_the_same_bits_under_emulation(format, tmp_path):
    layout, cpu = BlockLayout(format, ARM), cpu_with(ARM, "aarch64-linux-gnu")
    machine = compiler.target_machine(cpu)
    assembly = machine.emit_assembly(compiler.build_module(layout, machine))
    assert ("fmla" if format.float_type else "sdot") in assembly
    (tmp_path / "kernels.s").write_text(".arch armv8.2-a+dotprod\n" + assembly)
    activations().tofile(tmp_path / "rows")
    pack_matrix(random_matrix(format, OUTPUTS, INPUTS), ARM.panel).tofile(tmp_path / "panels")
    for height in range(1, ARM.rows + 1):
        (tmp_path / "main.s").write_text(arm_program(layout, height))
        for command in ("as kernels.s -o kernels.o", "as main.s -o main.o", "ld kernels.o main.o"):
            subprocess.run(f"aarch64-linux-gnu-{command}".split(), check=True, cwd=tmp_path)
        output = subprocess.run(["qemu-aarch64", "a.out"], check=True, cwd=tmp_path, stdout=subprocess.PIPE).stdout
        tiles = np.frombuffer(output, np.float32).reshape(-1, height, ARM.panel)
        assert (np.hstack(tiles) == on_this_cpu(format)[:height]).all()
