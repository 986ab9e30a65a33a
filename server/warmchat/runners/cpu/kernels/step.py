"""A whole forward pass as one compiled call, which every thread makes. It walks the model's table of operations."""

from warmchat.runners.cpu.kernels import encoders, experts, indexer, latent, layer_inputs, recurrent, streams
from warmchat.runners.cpu.kernels import operations as ops
from warmchat.runners.cpu.kernels.attention import attend, merge_partials
from warmchat.runners.cpu.kernels.heads import fill_rotations, rope_and_write_kv
from warmchat.runners.cpu.kernels.jit import entry_point, kernel
from warmchat.runners.cpu.kernels.layout import BAND, CHANNELS, Batch, Floats, Ints, Model, Scratch
from warmchat.runners.cpu.kernels.matmul import count_panel_tasks, multiply_panels, panel_bytes, set_input
from warmchat.runners.cpu.kernels.norms import add_normed, norm_input, rms_norm, scale_residual
from warmchat.runners.cpu.kernels.operations import Operation
from warmchat.runners.cpu.kernels.sparse_attention import attend_to_groups
from warmchat.runners.cpu.kernels.target import PANEL, STREAMS
from warmchat.runners.cpu.kernels.work_queue import finish_phase, own_tasks, take_tasks

UPCOMING_BYTES = 256 << 10  # that a waiting thread prefetches, which fit in the L2 cache


@kernel
def _count_tasks(op: Operation, batch: Batch, tokens: int) -> int:
    kind, segments, tasks = op["kind"], len(batch.state_sources), tokens
    if kind == ops.MATMUL:
        tasks = (tokens + BAND - 1) // BAND * count_panel_tasks(op, tokens)
    elif kind in (ops.ATTEND, ops.ATTEND_TO_GROUPS):
        tasks = len(batch.items) * op["key_heads"]
    elif kind == ops.POOL_KEYS:
        tasks = segments
    elif kind == ops.SCORE_GROUPS:
        tasks = indexer.count_scoring_tasks(batch)
    elif kind == ops.ADD_LAYER_INPUT and op["values_at"] >= batch.layer_inputs.shape[1]:
        tasks = 0
    elif kind == ops.CONVOLVE:
        tasks = segments * ((op["inputs"] + CHANNELS - 1) // CHANNELS)
    elif kind == ops.SCAN:
        tasks = segments * (op["heads"] * op["value_size"] // PANEL)
    elif kind == ops.GROUP_BY_EXPERT:
        tasks = 1
    elif kind == ops.QUANTISE_FOR_EXPERTS:
        tasks = tokens * op["chosen"]
    elif kind == ops.EXPERT_MATMUL:
        tasks = experts.count_groups(op, tokens) * count_panel_tasks(op, tokens)
    return tasks


@kernel
def _run_for_streams(op: Operation, model: Model, batch: Batch, scratch: Scratch, token: int, private: Floats) -> None:
    kind = op["kind"]
    if kind == ops.NORM_STREAMS:
        streams.norm_streams(op, model, batch, scratch, token)
        set_input(op, model, scratch, token, scratch.normed_streams[token], private)
    elif kind == ops.ACTIVATE_MIX:
        streams.activate_mix(op, scratch, token, private)
        set_input(op, model, scratch, token, private, private)
    elif kind == ops.MIX_STREAMS:
        streams.mix_streams(op, batch, scratch, token)
    elif kind == ops.ADD_TO_STREAMS:
        streams.add_to_streams(op, scratch, token)
    elif kind == ops.START_STREAMS:
        streams.start_streams(op, batch, scratch, token)
    elif kind == ops.GATE_NGRAMS:
        streams.gate_ngrams(op, model, scratch, token, private)
    elif kind == ops.ADD_CONVOLVED:
        streams.add_convolved(op, scratch, token)


@kernel
def _run_for_latent(op: Operation, model: Model, batch: Batch, scratch: Scratch, token: int, private: Floats) -> None:
    kind, row = op["kind"], scratch.product[token * op["result_width"] :]
    if kind == ops.WRITE_LATENT:
        latent.write_latent(op, model, batch, scratch, token, private)
    elif kind == ops.NORM_PRODUCT:
        rms_norm(op, model, op["vector"], op["inputs"], row, 0, private, 0)
        set_input(op, model, scratch, token, private, private)
    elif kind == ops.SPLIT_QUERIES:
        latent.split_heads(op, model, batch, scratch, token, row, op["inputs"] + op["rotated"], private)
    elif kind == ops.FINISH_QUERIES:
        latent.finish_queries(op, batch, scratch, token, private)
    elif kind == ops.MERGE_AND_SPLIT:
        merge_partials(op, model, batch, scratch, token, private)
        latent.split_heads(op, model, batch, scratch, token, private, op["inputs"], private)
    elif kind == ops.JOIN_HEADS:
        latent.join_heads(op, batch, scratch, token, private)
        set_input(op, model, scratch, token, private, private)


@kernel
def _run_for_token(op: Operation, model: Model, batch: Batch, scratch: Scratch, token: int, private: Floats) -> None:
    kind = op["kind"]
    if kind == ops.NORM:
        norm_input(op, model, batch, scratch, token, private)
    elif kind == ops.ROPE_AND_WRITE_KV:
        rope_and_write_kv(op, model, batch, scratch, token)
    elif kind == ops.MERGE_PARTIALS:
        merge_partials(op, model, batch, scratch, token, private)
        set_input(op, model, scratch, token, private, private)
    elif kind == ops.QUANTISE:
        set_input(op, model, scratch, token, scratch.product[token * op["result_width"] :], private)
    elif kind == ops.ADD_NORMED:
        add_normed(op, model, batch, scratch, token, private)
    elif kind == ops.ROTATIONS:
        fill_rotations(op, model, batch, scratch, token)
    elif kind == ops.PREPARE_SCAN:
        recurrent.prepare_scan(op, model, scratch, token)
    elif kind == ops.GATED_NORM:
        recurrent.gated_norm(op, model, scratch, token, private)
        set_input(op, model, scratch, token, private, private)
    elif kind == ops.ROUTE:
        experts.route(op, model, scratch, token, private)
    elif kind == ops.NORM_FOR_EXPERTS:
        experts.norm_for_experts(op, model, batch, scratch, token, private)
    elif kind == ops.SUM_EXPERTS:
        experts.sum_experts(op, model, scratch, token, private)
    elif kind == ops.SCALE_RESIDUAL:
        scale_residual(op, batch, token)
    elif kind == ops.MIX_LAYER_INPUTS:
        layer_inputs.mix_layer_inputs(op, model, batch, scratch, token, private)
    elif kind == ops.GATE_LAYER_INPUT:
        layer_inputs.gate_layer_input(op, batch, scratch, token, private)
        set_input(op, model, scratch, token, private, private)
    elif kind == ops.TAKE_LAYER_INPUT:
        set_input(op, model, scratch, token, batch.layer_inputs[token, op["values_at"] :], private)
    elif kind == ops.ADD_LAYER_INPUT:
        layer_inputs.add_layer_input(op, batch, token)
    elif kind == ops.CHOOSE_GROUPS:
        indexer.choose_groups(op, batch, scratch, token)
    elif kind >= encoders.FIRST_KIND:
        encoders.run_for_token(op, model, batch, scratch, token, private)
    elif op["streams"]:
        _run_for_streams(op, model, batch, scratch, token, private)
    else:
        _run_for_latent(op, model, batch, scratch, token, private)


@kernel
def _run_task(op: Operation, model: Model, batch: Batch, scratch: Scratch, tokens: int, task: int, thread: int) -> None:
    kind, private = op["kind"], scratch.private[thread]
    if kind == ops.MATMUL:
        tasks = count_panel_tasks(op, tokens)
        row, panels = task // tasks * BAND, range(task % tasks, op["outputs"] // PANEL, tasks)
        multiply_panels(op, model, batch, scratch, panels, row, min(row + BAND, tokens), private)
    elif kind == ops.EXPERT_MATMUL:
        experts.multiply_expert_panels(op, model, scratch, tokens, task, private)
    elif kind == ops.ATTEND:
        attend(op, model, batch, scratch, task, thread)
    elif kind == ops.ATTEND_TO_GROUPS:
        attend_to_groups(op, model, batch, scratch, task, thread)
    elif kind == ops.SCORE_GROUPS:
        indexer.score_groups(op, model, batch, scratch, task)
    elif kind == ops.POOL_KEYS:
        indexer.pool_keys(op, model, batch, scratch, task, private)
    elif kind == ops.SCAN:
        recurrent.scan(op, model, batch, scratch, task, private)
    elif kind == ops.CONVOLVE:
        recurrent.convolve(op, model, batch, scratch, task, private)
    elif kind == ops.GROUP_BY_EXPERT:
        experts.group_by_expert(op, scratch, tokens)
    elif kind == ops.QUANTISE_FOR_EXPERTS:
        experts.quantise_for_experts(op, model, scratch, task, private)
    else:
        _run_for_token(op, model, batch, scratch, task, private)


@kernel
def _upcoming_weights(model: Model, index: int, tokens: int, queue: Ints, thread: int) -> tuple[int, int, int]:
    """The start, end and `stride` of this thread's first weights in the next matmul after operation `index`."""
    for later in range(index + 1, len(model.operations)):
        op = model.operations[later]
        if op["kind"] == ops.MATMUL:
            tasks, size = count_panel_tasks(op, tokens), panel_bytes(op, model)
            first, end = own_tasks(queue, thread, tasks)
            start, stride = op["matrix"] + first * size, tasks * size if tasks < op["outputs"] // PANEL else 0
            return start, start + min((end - first) * size, UPCOMING_BYTES // (STREAMS if stride else 1)), stride
    return 0, 0, 0


@entry_point
def run_step(model: Model, batch: Batch, scratch: Scratch, queue: Ints, thread: int) -> None:
    """Work on the step until it is done. A thread that arrives after that finds no task, and writes nothing."""
    earlier_tasks = 0
    upcoming, upcoming_end, stride = _upcoming_weights(model, 0, len(batch.slots), queue, thread)
    for index in range(len(model.operations)):
        op = model.operations[index]
        if op["for_logits"] and not len(batch.logits_indices):
            break
        tokens = len(batch.logits_indices) if op["logits_only"] else len(batch.slots)
        tasks, finished = _count_tasks(op, batch, tokens), 0
        while True:
            first, end = take_tasks(queue, thread, earlier_tasks, tasks)
            if first == end:
                break
            for task in range(first, end):
                _run_task(op, model, batch, scratch, tokens, task, thread)
            finished += end - first
        earlier_tasks += tasks
        if op["kind"] == ops.MATMUL:
            upcoming, upcoming_end, stride = _upcoming_weights(model, index, tokens, queue, thread)
        upcoming += finish_phase(queue, finished, earlier_tasks, model.weights[upcoming:upcoming_end], stride)
