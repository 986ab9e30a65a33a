"""The operations of a recurrent mixer, and its part of a slot of state."""

import torch

from warmchat.models.spec.model import ModelSpec
from warmchat.models.spec.recurrent import DeltaNetSpec, MambaSpec, RecurrentSpec, ShortConvSpec
from warmchat.runners.cpu.emitter import Emitter, OperationFields, padded, part_starts
from warmchat.runners.cpu.kernels import operations as ops
from warmchat.runners.cpu.kernels.recurrent import TAPS


def state_floats(mixer: RecurrentSpec) -> int:
    """The convolution's last inputs, and then the matrix of each head."""
    matrices = 0 if isinstance(mixer, ShortConvSpec) else mixer.key_size * mixer.width
    return (TAPS - 1) * mixer.channels + matrices


def slot_floats(spec: ModelSpec) -> int:
    return sum(map(state_floats, spec.recurrent_mixers))


def add_recurrent_mixer(
    emitter: Emitter, mixer: RecurrentSpec, prefix: str, norm: OperationFields, state: int
) -> OperationFields:
    """`state` is where its part of a slot begins. Returns the `make_input` of its output projection."""
    parts, width = mixer.projected, mixer.width
    starts = part_starts(parts)
    row: OperationFields = {"result_width": starts[-1]}
    if isinstance(mixer, ShortConvSpec):
        row |= {"mixer": ops.SHORT_CONV, "first_output": 0, "gates_at": width, "values_at": 2 * width}
    elif isinstance(mixer, DeltaNetSpec):
        keys = mixer.key_heads * mixer.key_size
        row |= {"mixer": ops.DELTA_NET, "first_output": 0, "queries_at": 0, "keys_at": keys, "values_at": 2 * keys}
        row |= {"gates_at": starts[1], "strengths_at": starts[2], "decays_at": starts[3]}
    else:
        keys = mixer.key_heads * mixer.key_size
        row |= {"mixer": ops.MAMBA, "gates_at": 0, "first_output": width, "values_at": width, "keys_at": 2 * width}
        row |= {"queries_at": 2 * width + keys, "decays_at": width + mixer.channels}
        row |= {"strengths_at": starts[-1], "result_width": starts[-1] + padded(mixer.heads)}  # no projection fills it
    emitter.project(norm, prefix, parts, {"result_width": row["result_width"]})
    emitter.add(ops.CONVOLVE, inputs=mixer.channels, vector=_taps(emitter, mixer, prefix), state=state, **row)
    if isinstance(mixer, ShortConvSpec):
        return row | {"kind": ops.QUANTISE, "inputs": width}

    packer, module = emitter.packer, prefix + mixer.module
    row |= {name: getattr(mixer, name) for name in ("heads", "key_heads", "key_size", "value_size")}
    names = ("A_log", "dt_bias", "D") if isinstance(mixer, MambaSpec) else ("A_log", "dt_bias")
    log_rates, *others = (packer.read_vector([f"{module}.{name}"], mixer.heads) for name in names)
    row["vector"] = packer.add_vector(torch.cat([log_rates.exp(), *others]))
    emitter.add(ops.PREPARE_SCAN, **row)
    emitter.add(ops.SCAN, state=state + (TAPS - 1) * mixer.channels, **row)
    gains = packer.read_vector([f"{module}.norm.weight"], width if isinstance(mixer, MambaSpec) else mixer.value_size)
    return row | {"kind": ops.GATED_NORM, "inputs": width, "vector": packer.add_vector(gains)}


def _taps(emitter: Emitter, mixer: RecurrentSpec, prefix: str) -> int:
    """As [tap, channel], with the bias as one more row."""
    packer, name, channels = emitter.packer, prefix + mixer.convolution, mixer.channels
    table = torch.zeros(TAPS + 1, channels)
    table[TAPS - mixer.taps : TAPS] = packer.read_vector([f"{name}.weight"], channels * mixer.taps).view(channels, -1).T
    if packer.has(f"{name}.bias"):
        table[TAPS] = packer.read_vector([f"{name}.bias"], channels)
    return packer.add_vector(table.flatten())
