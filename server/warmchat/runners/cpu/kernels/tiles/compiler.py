"""Compiles the matmul's functions for a weight format."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numpy.typing import NDArray

from warmchat.models.quantise.weight_format import WeightFormat
from warmchat.runners.cpu.kernels.target import Cpu
from warmchat.runners.cpu.kernels.tiles.band import emit_band, has_band
from warmchat.runners.cpu.kernels.tiles.grid import emit_look_up
from warmchat.runners.cpu.kernels.tiles.inputs import emit_prepare
from warmchat.runners.cpu.kernels.tiles.integer_tiles import BlockSumTile, GroupSumTile
from warmchat.runners.cpu.kernels.tiles.layout import BlockLayout
from warmchat.runners.cpu.kernels.tiles.object_cache import cached_object
from warmchat.runners.cpu.kernels.tiles.tile import FloatTile, emit_tile

# What the step's kernels know of a format: the addresses of its functions, and the sizes in its `BlockLayout`.
FUNCTIONS = ("prepare", "tile", "band")  # the last has the address 0 unless `has_band`
SIZES = ("block_bytes", "record_bytes", "least_ahead")
COMPILED_FORMAT = np.dtype([(name, np.int64) for name in (*FUNCTIONS, "block", *SIZES)])


def compile_formats(formats: Sequence[WeightFormat], cpu: Cpu) -> NDArray[np.void]:
    """A COMPILED_FORMAT for each. The addresses stay valid for the life of the process."""
    table = np.zeros(len(formats), COMPILED_FORMAT)
    for index, format in enumerate(formats):
        layout = BlockLayout(format, cpu.instructions)
        addresses = map(_engine(layout, cpu).get_function_address, FUNCTIONS)
        table[index] = *addresses, format.block, *(getattr(layout, name) for name in SIZES)
    return table


def target_machine(cpu: Cpu) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(cpu.triple).create_target_machine(cpu.name, cpu.features, opt=2, jit=True)


def build_module(layout: BlockLayout, machine: Any) -> Any:
    """It has FUNCTIONS."""
    source = ir.Module()
    source.triple, source.data_layout = machine.triple, str(machine.target_data)
    emit_prepare(source, "prepare", layout)
    if layout.format.grid:
        emit_look_up(source, layout)
    if layout.format.float_type:
        emit_tile(source, "tile", layout, FloatTile)
    else:
        kind = BlockSumTile if layout.sums_whole_blocks else GroupSumTile
        emit_tile(source, "tile", layout, kind)
        if has_band(layout):
            emit_band(source, "band", layout, kind)
    module = binding.parse_assembly(str(source))
    # The code is already unrolled and vectorised. More passes would only cost time.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return module


@cache  # an engine owns its machine code, which a late thread may still run after its runner has closed
def _engine(layout: BlockLayout, cpu: Cpu) -> Any:
    machine = target_machine(cpu)
    code = cached_object((layout, cpu), lambda: machine.emit_object(build_module(layout, machine)))
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine
