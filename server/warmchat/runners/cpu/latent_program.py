"""The operations of latent attention."""

import torch

from warmchat.models.spec.attention_parts import LatentSpec
from warmchat.models.spec.projections import Projected
from warmchat.runners.cpu.emitter import Emitter, OperationFields, part_starts
from warmchat.runners.cpu.kernels import operations as ops


def add_latent_attention(
    emitter: Emitter, latent: LatentSpec, prefix: str, starts: list[int], heads: OperationFields, scale: float
) -> OperationFields:
    """`starts` says where the input projections' parts begin. Returns the `make_input` of the output projection."""
    count, packer = emitter.spec.heads, emitter.packer
    heads = heads | {"is_interleaved": latent.is_interleaved, "epsilon": latent.epsilon}
    gains = emitter.gains(prefix, latent.norm, latent.rank)
    emitter.add(ops.WRITE_LATENT, vector=gains, keys_at=starts[1], writes_kv=True, **heads)
    if latent.query_rank:
        norm = heads | {"kind": ops.NORM_PRODUCT, "inputs": latent.query_rank}
        queries = [Projected((latent.query_expansion,), count * latent.query_size)]
        emitter.project(
            norm | {"vector": emitter.gains(prefix, latent.query_norm, latent.query_rank)}, prefix, queries, {}
        )
        heads["result_width"] = part_starts(queries)[-1]

    sizes = [latent.plain_size, latent.value_size]
    expansion = packer.read_vector([f"{prefix}{latent.expansion}.weight"], count * sum(sizes) * latent.rank)
    to_keys, to_values = expansion.view(count, -1, latent.rank).split(sizes, dim=1)
    _multiply_heads(emitter, heads | {"kind": ops.SPLIT_QUERIES}, to_keys.mT)
    emitter.add(ops.FINISH_QUERIES, queries_at=latent.plain_size, scale=scale, **heads)
    emitter.add(ops.ATTEND, window=ops.NO_WINDOW, **heads)
    _multiply_heads(emitter, heads | {"kind": ops.MERGE_AND_SPLIT}, to_values)
    return {"kind": ops.JOIN_HEADS, "heads": count, "inputs": count * latent.value_size}


def _multiply_heads(emitter: Emitter, make_input: OperationFields, weights: torch.Tensor) -> None:
    """`weights` are [head, output, input]."""
    (heads, outputs, inputs), matrix = weights.shape, emitter.packer.add_floats(weights.flatten(0, 1))
    form: OperationFields = {"inputs": inputs, "format": matrix.format}
    emitter.operations.append(make_input | form)
    emitter.add(
        ops.EXPERT_MATMUL, experts=heads, chosen=heads, outputs=outputs, matrix=matrix.start, epilogue=ops.STORE, **form
    )
