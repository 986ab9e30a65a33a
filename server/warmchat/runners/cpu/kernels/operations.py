"""The table of operations that a step runs in order. `runners/cpu/program.py` writes it from a `ModelSpec`."""

import numpy as np

# The kinds of operation. `step.py` says how each is split into tasks.
(
    ROTATIONS,  # work out the cosines and sines of one RoPE table
    NORM,  # RMS-norm the residual stream, if there are gains, and make it the next matmul's input
    MATMUL,
    ROPE_AND_WRITE_KV,  # norm and rotate queries and keys, and write keys and values to their page
    ATTEND,
    ATTEND_TO_GROUPS,  # see `sparse_attention.py`
    MERGE_PARTIALS,  # merge the partial attention results, and make them the next matmul's input
    QUANTISE,  # make the last matmul's output the next one's input
    ADD_NORMED,  # RMS-norm the last matmul's output, if there are gains, and add it to the residual stream
    NORM_PRODUCT,  # RMS-norm the start of the last matmul's output, and make it the next one's input
    SCALE_RESIDUAL,
    TAKE_LAYER_INPUT,  # make a part of `Batch.layer_inputs` the next matmul's input
    MIX_LAYER_INPUTS,  # this and the next two are in `layer_inputs.py`
    GATE_LAYER_INPUT,
    ADD_LAYER_INPUT,
    WRITE_LATENT,  # this and the next four are in `latent.py`
    SPLIT_QUERIES,
    FINISH_QUERIES,
    MERGE_AND_SPLIT,
    JOIN_HEADS,
    POOL_KEYS,  # this and the next two are in `indexer.py`
    SCORE_GROUPS,
    CHOOSE_GROUPS,
    START_STREAMS,  # this and the next six are in `streams.py`
    NORM_STREAMS,
    ACTIVATE_MIX,
    MIX_STREAMS,
    ADD_TO_STREAMS,
    GATE_NGRAMS,
    ADD_CONVOLVED,
    CONVOLVE,  # this and the next three are in `recurrent.py`
    PREPARE_SCAN,
    SCAN,
    GATED_NORM,
    ROUTE,  # this and the rest are in `experts.py`
    GROUP_BY_EXPERT,
    NORM_FOR_EXPERTS,
    QUANTISE_FOR_EXPERTS,
    EXPERT_MATMUL,
    SUM_EXPERTS,
) = range(40)

# What a MATMUL does with its result, its epilogue. An activation joins it with the gate that the MATMUL before stored.
STORE, ADD_TO_RESIDUAL, LOGITS, SILU, GELU_TANH, RELU2, CLAMPED_SWIGLU = range(7)
ACTIVATIONS = SILU  # and those after it

SHORT_CONV, DELTA_NET, MAMBA, PLAIN_CONV = range(4)  # the recurrent mixers, and a convolution that is not part of one

ABSENT = -1  # in `vector`, `rope`, `input_order` and `gates_at`
NO_WINDOW = 1 << 40

OPERATION = np.dtype(
    [
        ("kind", np.int64),
        ("logits_only", np.int64),  # 1 to run on only the tokens whose logits are wanted
        ("for_logits", np.int64),  # 1 if no KV or state depends on it, so that a step without logits skips it
        ("kv_start", np.int64),  # where the layer's KV begins in a page
        *((name, np.int64) for name in ("head_stride", "values_start", "keys_by_token", "is_int8")),  # see `LayerKv`
        ("writes_kv", np.int64),
        ("inputs", np.int64),  # values in each token's input
        ("outputs", np.int64),  # of a MATMUL
        ("first_output", np.int64),  # where those begin in each token's result, which several MATMULs may share
        ("result_width", np.int64),
        ("format", np.int64),  # of a MATMUL's weights, or of the one whose input is being made
        ("input_order", np.int64),  # where that MATMUL's order of inputs begins in `Model.input_orders`
        ("matrix", np.int64),  # where a MATMUL's weights begin in `Model.weights`
        ("vector", np.int64),  # where a norm's gains or a MATMUL's bias begin in `Model.vectors`
        ("epilogue", np.int64),
        ("rope", np.int64),  # which RoPE table
        ("rotated", np.int64),  # elements of each head that RoPE rotates
        ("is_interleaved", np.int64),  # 1 if latent attention's RoPE pairs neighbouring elements
        ("norm_all_heads", np.int64),  # 1 if ROPE_AND_WRITE_KV norms all query heads together, and all key heads
        ("normed_parts", np.int64),  # how many of queries, keys and values it norms
        ("window", np.int64),
        ("first_position", np.int64),  # that attention sees
        ("sees_spans", np.int64),
        ("gates_heads", np.int64),  # 1 if attention has one gate for each head
        ("group", np.int64),  # tokens in one of an indexer's groups, of which a query sees `chosen`
        ("streams", np.int64),
        *((name, np.int64) for name in ("taps", "dilation")),
        ("mixer", np.int64),  # which recurrent mixer
        *((name, np.int64) for name in ("heads", "key_heads", "key_size", "value_size")),  # of any mixer
        ("state", np.int64),  # where the operation's part of a slot of state begins
        # Where these begin in each token's row of the last matmul's result.
        *((f"{name}_at", np.int64) for name in ("queries", "keys", "values", "gates", "decays", "strengths")),
        *((name, np.int64) for name in ("experts", "chosen", "groups", "chosen_groups", "normalised", "has_mlp")),
        ("is_sigmoid", np.int64),  # 1 if a router's scores, or a delta net's gates, are sigmoids
        ("epsilon", np.float64),  # of RMS norms
        ("limit", np.float64),  # of CLAMPED_SWIGLU
        ("scale", np.float64),  # multiplies the operation's result; in ROPE_AND_WRITE_KV, only the queries
        ("softcap", np.float64),  # of attention scores or logits; 0 for none
    ]
)
Operation = np.void  # one record of the table
