"""The matmul's generated code, in every weight format and on every instruction set, whatever this CPU has."""

import ctypes
import platform
import shutil
import subprocess
from dataclasses import replace
from unittest.mock import Mock

import numba
import numpy as np
import pytest
from llvmlite import binding, ir

from tests.support.formats import FORMATS, NARROW_TYPES, as_floats, format_named, random_matrix
from warmchat.models.quantise.weight_format import WeightFormat
from warmchat.runners.cpu.kernels.jit import I8, I32
from warmchat.runners.cpu.kernels.target import HOST, X86, Cpu
from warmchat.runners.cpu.kernels.tiles import band, compiler, dot, grid
from warmchat.runners.cpu.kernels.tiles.emit import vector
from warmchat.runners.cpu.kernels.tiles.instruction_sets import INSTRUCTION_SETS
from warmchat.runners.cpu.kernels.tiles.layout import BlockLayout
from warmchat.runners.cpu.panels import pack_matrix

OUTPUTS, INPUTS, ROWS = 32, 512, 8
BY_NAME = {each.name: each for each in INSTRUCTION_SETS}
ARM = BY_NAME["Arm sdot"]
X86_SETS = [each for each in INSTRUCTION_SETS if "avx2" in each.needs]
FILLING_SHORTS = {"4 bits in groups of 64": WeightFormat(4, 64, 64, zero=8)}  # a group's sum only just fits in 16 bits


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


def panels_of(layout, inputs=INPUTS):
    packed = pack_matrix(random_matrix(layout.format, OUTPUTS, inputs), layout.panel)
    return packed.reshape(OUTPUTS // layout.panel, -1)


def prepared(engine, layout, rows):
    blocks, height = rows.shape[1] // layout.format.block, layout.instructions.rows
    records = np.zeros((-(-len(rows) // height), blocks, height, layout.record_bytes), np.uint8)
    for index, row in enumerate(rows):
        call(engine.get_function_address("prepare"), row, blocks, records[index // height, 0, index % height])
    return records


def multiply(engine, layout, height, rows=None):
    """The test matrix times the rows, by default `activations`, in tiles of this height."""
    rows = activations() if rows is None else rows
    panels = panels_of(layout, rows.shape[1])
    tiles = np.full((len(panels), len(rows), layout.panel), np.nan, np.float32)
    for first in range(0, len(rows), height):
        records = prepared(engine, layout, chunk := rows[first : first + height])
        for weights, tile in zip(panels, tiles, strict=True):
            arguments = len(chunk), records, weights, records.shape[1], tile[first:], 0, 64, 1, 0
            call(engine.get_function_address("tile"), *arguments)
    return np.hstack(tiles)


def multiply_as_band(engine, layout, rows):
    records, panels = prepared(engine, layout, rows), panels_of(layout, rows.shape[1])
    out = np.full((len(panels), len(rows), layout.panel), np.nan, np.float32)
    for weights, own in zip(panels, out, strict=True):
        call(engine.get_function_address("band"), len(rows), records, weights, records.shape[1], own)
    return np.hstack(out)


def multiply_at_once(engine, layout, rows):
    """One tile times all the panels, in one call."""
    records, panels = prepared(engine, layout, rows), panels_of(layout, rows.shape[1])
    out = np.full((len(panels), layout.instructions.rows, layout.panel), np.nan, np.float32)
    arguments = len(rows), records, panels, records.shape[1], out, 0, 64, len(panels), panels.strides[0]
    call(engine.get_function_address("tile"), *arguments)
    return np.hstack(out)[: len(rows)]


def band_rows():
    """Their inputs end within a chunk. Every value of one row is the largest or the smallest."""
    rows = np.random.default_rng(2).normal(size=(2 * ROWS, band.CHUNK + 256)).astype(np.float32)
    rows[1], rows[2], rows[5], rows[6] = 3, -3, 0, np.sign(rows[6])
    return rows


def on_this_cpu(format, rows=None):
    layout = BlockLayout(format, HOST.instructions)
    return multiply(compiler._engine(layout, HOST), layout, HOST.instructions.rows, rows)


@pytest.fixture(params=[*FORMATS, *NARROW_TYPES, *FILLING_SHORTS])
def format(request):
    return FILLING_SHORTS.get(request.param) or format_named(request.param)


def test_the_product_is_that_of_the_dequantised_matrix(format):
    weights, rows = as_floats(random_matrix(format, OUTPUTS, INPUTS)).double().numpy(), activations()
    typical = np.linalg.norm(rows, axis=1)[:, None] * np.linalg.norm(weights, axis=1) / INPUTS**0.5
    assert (np.abs(on_this_cpu(format) - rows @ weights.T) <= (1e-4 if format.float_type else 0.04) * typical).all()


@pytest.mark.parametrize("instructions", [*filter(host_has, INSTRUCTION_SETS)], ids=lambda each: each.name)
def test_neither_the_instruction_set_nor_the_tiles_height_changes_a_bit(format, instructions):
    # Without these two features, LLVM calls its run-time library for float16 and for fused multiply-adds.
    cpu = Cpu(HOST.triple, "", "+fma,+f16c") if instructions.dot == "portable" and X86 else cpu_with(instructions)
    layout, expected = BlockLayout(format, instructions), on_this_cpu(format)
    engine = compiler._engine(layout, cpu)
    for height in range(1, instructions.rows + 1):
        assert (multiply(engine, layout, height) == expected).all()
        if instructions.streams > 1:
            assert (multiply_at_once(engine, layout, activations()[:height]) == expected[:height]).all()
    if band.has_band(layout):
        assert (multiply_as_band(engine, layout, band_rows()) == on_this_cpu(format, band_rows())).all()


def test_machine_code_is_compiled_once_and_again_if_its_file_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "build_module", build := Mock(wraps=compiler.build_module))
    layout = BlockLayout(FORMATS["4 bits"], HOST.instructions)

    def start(layout=layout):
        return multiply(compiler._engine.__wrapped__(layout, HOST), layout, 1)

    first = start()
    assert (start() == first).all() and build.call_count == 1
    (file,) = tmp_path.rglob("*.o")
    file.write_bytes(file.read_bytes()[:-100])
    assert (start() == first).all() and (start() == first).all() and build.call_count == 2
    assert (start(replace(layout, format=replace(layout.format, unit=0.5))) == first / 2).all()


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
    target = binding.Target.from_triple(HOST.triple)  # optimising the spelled-out code would take minutes
    machine = target.create_target_machine(HOST.name, HOST.features, opt=0, jit=True)
    engine = binding.create_mcjit_compiler(compiler.build_module(layout, machine), machine)
    engine.finalize_object()
    monkeypatch.undo()
    assert (multiply(engine, layout, 2) == on_this_cpu(format)).all()
    if band.has_band(layout):
        assert (multiply_as_band(engine, layout, band_rows()) == on_this_cpu(format, band_rows())).all()


def arm_program(layout, function, height):
    """Assembly that multiplies `rows` by each of `panels`, and writes the tiles to standard output."""
    blocks, panels = INPUTS // layout.format.block, OUTPUTS // layout.panel
    lines = [".global _start", "_start:"]

    def invoke(instruction, *arguments):
        lines.extend([*(f"ldr x{index}, ={each}" for index, each in enumerate(arguments)), instruction])

    for row in range(height):
        invoke("bl prepare", f"rows+{4 * INPUTS * row}", blocks, f"records+{row * layout.record_bytes}")
    for panel in range(panels):
        weights = f"panels+{panel * blocks * layout.block_bytes}"
        invoke(f"bl {function}", height, "records", weights, blocks, "out", 0, 64)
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
    runs = [("tile", height) for height in range(1, ARM.rows + 1)]
    for function, height in [*runs, ("band", ARM.rows)] if band.has_band(layout) else runs:
        (tmp_path / "main.s").write_text(arm_program(layout, function, height))
        for command in ("as kernels.s -o kernels.o", "as main.s -o main.o", "ld kernels.o main.o"):
            subprocess.run(f"aarch64-linux-gnu-{command}".split(), check=True, cwd=tmp_path)
        output = subprocess.run(["qemu-aarch64", "a.out"], check=True, cwd=tmp_path, stdout=subprocess.PIPE).stdout
        tiles = np.frombuffer(output, np.float32).reshape(-1, height, ARM.panel)
        assert (np.hstack(tiles) == on_this_cpu(format)[:height]).all()
