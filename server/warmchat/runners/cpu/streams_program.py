"""The operations of a model that has several residual streams."""

from warmchat.models.spec.projections import Projected
from warmchat.models.spec.streams import INJECT, MIX_DOWN, MIX_UP, STREAM_NORM, NgramsSpec, StreamsSpec
from warmchat.runners.cpu.emitter import Emitter, OperationFields, part_starts
from warmchat.runners.cpu.kernels import operations as ops
from warmchat.runners.cpu.recurrent_program import add_convolution


def add_mix(emitter: Emitter, streams: StreamsSpec, module: str, *, is_final: bool = False) -> None:
    """Mix the streams into the next block's input, or the output head's."""
    prefix, width = f"{module}.", streams.count * emitter.spec.hidden
    own: OperationFields = {"streams": streams.count, "inputs": width, "logits_only": is_final}
    parts = [Projected((MIX_DOWN,), streams.rank), Projected((INJECT,), streams.count)][: 1 if is_final else 2]
    starts = part_starts(parts)
    norm = own | {"kind": ops.NORM_STREAMS, "vector": emitter.gains(prefix, STREAM_NORM, width)}
    emitter.project(norm, prefix, parts, {"scale": 1 / streams.count, "logits_only": is_final})
    activate = own | {"kind": ops.ACTIVATE_MIX, "inputs": streams.rank, "result_width": starts[-1]}
    activate["gates_at"] = ops.ABSENT if is_final else starts[1]
    emitter.project(activate, prefix, [Projected((MIX_UP,), width)], {"logits_only": is_final})
    emitter.add(ops.MIX_STREAMS, **own)


def add_ngrams(emitter: Emitter, ngrams: NgramsSpec, prefix: str, inputs_at: int) -> None:
    """`inputs_at` is where this layer's embeddings begin in a token's `Batch.layer_inputs`."""
    spec = emitter.spec
    assert spec.streams
    width = spec.streams.count * spec.hidden
    parts = [
        Projected((module,), outputs) for module, outputs in zip(ngrams.key_value, (width, spec.hidden), strict=True)
    ]
    emitter.project({"kind": ops.TAKE_LAYER_INPUT, "inputs": ngrams.width, "values_at": inputs_at}, prefix, parts, {})
    row: OperationFields = {"streams": spec.streams.count, "result_width": part_starts(parts)[-1]}
    emitter.add(ops.GATE_NGRAMS, inputs=width, vector=emitter.joined_gains(prefix, ngrams.norms, width), **row)
    convolution = row | {"mixer": ops.PLAIN_CONV, "inputs": width, "taps": ngrams.taps, "dilation": ngrams.length}
    add_convolution(emitter, prefix + ngrams.convolution, convolution)
    emitter.add(ops.ADD_CONVOLVED, inputs=width, **row)
