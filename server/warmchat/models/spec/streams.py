"""The parts of a `ModelSpec` that has several residual streams, each as wide as the hidden size."""

from dataclasses import dataclass

# The parts of a hyper-connection's module.
STREAM_NORM, MIX_DOWN, MIX_UP, INJECT = "hc_norm", "input_mix_weight_down", "input_mix_weight_up", "block_inject_weight"


@dataclass(frozen=True, slots=True)
class StreamsSpec:
    """Hyper-connections. Every stream starts as the token's embedding, and `x` is all of them, each normed by itself.

    A block's input is the mean over the streams of x * sigmoid(up(silu(down(x) / count))). Each stream then gains the
    block's output times its element of 2 * sigmoid(inject(x) / count). The output head reads such a mean too.
    """

    count: int
    rank: int  # the outputs of `down`
    before_mixer: str = "attn_hyper_connection"
    before_mlp: str = "mlp_hyper_connection"
    final: str = "model.hyper_connection_mixer"


@dataclass(frozen=True, slots=True)
class NgramsSpec:
    """Embeddings of the last few tokens, which a layer adds to the streams before its mixer.

    For each length from 2 to `length`, each of `heads` hashes picks a row of a table that is too large for memory. The
    rows are joined, and projected to a value and to a key for each stream. A stream gains `y + silu(conv(norm(y)))`,
    where y is the value times sigmoid(the signed root of (norm(key) . norm(stream) / the root of the hidden size)).
    """

    width: int  # of the joined rows
    length: int  # also the convolution's dilation
    heads: int
    taps: int
    boundary_token: int  # it stands for the tokens before itself, and before the sequence's start
    table: str = "ple.ple_embedding.ngram_embedding"
    hashes: str = "ple.ple_embedding"  # has the buffers that `ngram_hashes.py` names
    key_value: tuple[str, str] = ("ple.key_proj", "ple.value_proj")
    norms: tuple[str, str, str] = ("ple.norm_key", "ple.norm_query", "ple.norm_conv")
    convolution: str = "ple.conv1d"
