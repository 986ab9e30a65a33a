"""The operations of a recurrent mixer."""

import torch

from warmchat.models.spec.recurrent import DeltaNetSpec, MambaSpec, RecurrentSpec, ShortConvSpec
from warmchat.runners.cpu.emitter import Emitter, OperationFields, part_starts
from warmchat.runners.cpu.kernels import operations as ops
from warmchat.runners.cpu.kernels.target import padded


def add_recurrent_mixer(emitter: Emitter, mixer: RecurrentSpec, prefix: str, norm: OperationFields) -> OperationFields:
    """Returns the `make_input` of its output projection."""
    parts, width = mixer.projected, mixer.width
    starts = part_starts(parts)
    row: OperationFields = {"result_width": starts[-1]}
    if isinstance(mixer, ShortConvSpec):
        row |= {"mixer": ops.SHORT_CONV, "first_output": 0, "gates_at": width, "values_at": 2 * width}
    elif isinstance(mixer, DeltaNetSpec):
        keys = mixer.key_heads * mixer.key_size
        row |= {"mixer": ops.DELTA_NET, "first_output": 0, "queries_at": 0, "keys_at": keys, "values_at": 2 * keys}
        row |= {"gates_at": starts[1], "strengths_at": starts[2], "decays_at": starts[3]}
        row["is_sigmoid"] = mixer.has_sigmoid_gate
    else:
        keys = mixer.key_heads * mixer.key_size
        row |= {"mixer": ops.MAMBA, "gates_at": 0, "first_output": width, "values_at": width, "keys_at": 2 * width}
        row |= {"queries_at": 2 * width + keys, "decays_at": width + mixer.channels}
        row |= {"strengths_at": starts[-1], "result_width": starts[-1] + padded(mixer.heads)}  # no projection fills it
    emitter.project(norm, prefix, parts, {"result_width": row["result_width"]})
    add_convolution(
        emitter, prefix + mixer.convolution, row | {"inputs": mixer.channels, "taps": mixer.taps, "dilation": 1}
    )
    if isinstance(mixer, ShortConvSpec):
        return row | {"kind": ops.QUANTISE, "inputs": width}

    packer, module = emitter.packer, prefix + mixer.module
    row |= {name: getattr(mixer, name) for name in ("heads", "key_heads", "key_size", "value_size")}
    names = ("A_log", "dt_bias", "D") if isinstance(mixer, MambaSpec) else ("A_log", "dt_bias")
    log_rates, *others = (packer.read_vector([f"{module}.{name}"], mixer.heads) for name in names)
    row["vector"] = packer.add_vector(torch.cat([log_rates.exp(), *others]))
    emitter.add(ops.PREPARE_SCAN, **row)
    emitter.add(ops.SCAN, state=emitter.take_state(mixer.key_size * width), **row)
    gains = packer.read_vector([f"{module}.norm.weight"], width if isinstance(mixer, MambaSpec) else mixer.value_size)
    return row | {"kind": ops.GATED_NORM, "inputs": width, "vector": packer.add_vector(gains)}


def add_convolution(emitter: Emitter, module: str, fields: OperationFields) -> None:
    """Its vector is [tap, channel], with the bias as one more row."""
    packer, (channels, taps, dilation) = emitter.packer, (int(fields[name]) for name in ("inputs", "taps", "dilation"))
    table = torch.zeros(taps + 1, channels)
    table[:taps] = packer.read_vector([f"{module}.weight"], channels * taps).view(channels, -1).T
    if packer.has(f"{module}.bias"):
        table[taps] = packer.read_vector([f"{module}.bias"], channels)
    state = emitter.take_state((taps - 1) * dilation * channels)
    emitter.add(ops.CONVOLVE, vector=packer.add_vector(table.flatten()), state=state, **fields)
