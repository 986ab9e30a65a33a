"""The operations of a layer's attention."""

import torch

from warmchat.models.spec.attention_parts import IndexerSpec
from warmchat.models.spec.draft_head import MtpSpec
from warmchat.models.spec.model import AttentionSpec
from warmchat.models.spec.projections import Projected
from warmchat.runners.cpu.emitter import Emitter, OperationFields, part_starts
from warmchat.runners.cpu.kernels import operations as ops
from warmchat.runners.cpu.latent_program import add_latent_attention
from warmchat.runners.cpu.pages import LayerKv, kv_starts
from warmchat.runners.cpu.states import indexer_floats


def add_attention(emitter: Emitter, attention: AttentionSpec, index: int, norm: OperationFields) -> OperationFields:
    """Returns the `make_input` of its output projection."""
    spec, prefix, kv = emitter.spec, emitter.spec.layer_prefix(index), LayerKv.of(emitter.spec, attention)
    (kv_heads, size), parts = spec.kv_shape(attention), spec.mixer_inputs(spec.layers[index])
    widths = [spec.heads * size, kv_heads * size, kv_heads * size]
    if is_split := len(attention.qkv) == len(widths):  # each is then padded to whole panels by itself
        parts[:1] = [Projected((source,), width) for source, width in zip(attention.qkv, widths, strict=True)]
    starts = part_starts(parts)
    emitter.project(norm, prefix, parts, {})

    heads: OperationFields = {"heads": spec.heads, "key_heads": kv_heads, "key_size": size, "result_width": starts[-1]}
    heads["kv_start"] = kv_starts(spec)[index if attention.kv_from is None else attention.kv_from]
    heads |= {"head_stride": kv.head_stride, "values_start": kv.values_start, "keys_by_token": kv.keys_by_token}
    heads["value_size"] = attention.latent.rank if attention.latent else size
    if attention.rope:
        heads |= {"rope": spec.ropes.index(attention.rope), "rotated": 2 * len(attention.rope.frequencies)}
    if attention.latent:
        return add_latent_attention(emitter, attention.latent, prefix, starts, heads, attention.scale)

    keys_at, values_at = starts[1:3] if is_split else (widths[0], widths[0] + widths[1])
    place = heads | _head_norms(emitter, attention, prefix) | {"keys_at": keys_at, "values_at": values_at}
    emitter.add(ops.ROPE_AND_WRITE_KV, scale=attention.scale, writes_kv=attention.kv_from is None, **place)
    if indexer := attention.indexer:
        heads |= {"group": indexer.group, "chosen": indexer.chosen}
        own = {"queries_at": starts[-2], "kv_start": heads["kv_start"] + kv.index_start}
        _add_indexer(emitter, indexer, prefix, heads | own | {"state": emitter.take_state(indexer_floats(attention))})
        emitter.add(ops.ATTEND_TO_GROUPS, **heads)
    else:
        mask = {"window": attention.window or ops.NO_WINDOW, "sees_spans": attention.sees_spans}
        mask["first_position"] = isinstance(spec.draft_head, MtpSpec)  # no hidden state comes before the first token
        emitter.add(ops.ATTEND, softcap=attention.softcap or 0, **heads, **mask)

    merge = heads | {"kind": ops.MERGE_PARTIALS, "inputs": spec.heads * size}
    if attention.gate:
        merge |= {"gates_at": starts[3 if is_split else 1], "gates_heads": attention.gates_heads}
    if attention.sinks:
        merge["vector"] = emitter.packer.add_vector(emitter.packer.read_vector([prefix + attention.sinks], spec.heads))
    return merge


def _head_norms(emitter: Emitter, attention: AttentionSpec, prefix: str) -> OperationFields:
    if not attention.qk_norm:
        return {}
    spec, packer, all_heads = emitter.spec, emitter.packer, attention.qk_norm == "projection"
    (kv_heads, size), parts = spec.kv_shape(attention), 2 if attention.kv_from is None else 1
    gains = torch.ones((spec.heads + kv_heads if all_heads else parts) * size)
    if attention.qk_norms:
        names = [f"{prefix}{name}.weight" for name in attention.qk_norms[:parts]]
        gains = packer.read_vector(names, len(gains)) + spec.norm_offset
    vector = packer.add_vector(torch.cat([gains, torch.ones(size)]))
    return {"vector": vector, "norm_all_heads": all_heads, "normed_parts": parts + attention.norms_values}


def _add_indexer(emitter: Emitter, indexer: IndexerSpec, prefix: str, fields: OperationFields) -> None:
    fields = fields | {"heads": indexer.heads, "key_size": indexer.size}
    emitter.add(
        ops.POOL_KEYS, vector=emitter.joined_gains(prefix, indexer.norms, indexer.size), writes_kv=True, **fields
    )
    emitter.add(ops.SCORE_GROUPS, **fields)
    emitter.add(ops.CHOOSE_GROUPS, **fields)
