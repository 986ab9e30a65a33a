"""The optional parts of an `AttentionSpec` that change what its KV pages hold."""

from dataclasses import dataclass

from warmchat.models.spec.projections import Projected


@dataclass(frozen=True, slots=True)
class LatentSpec:
    """Multi-head latent attention. A token's KV is one latent vector and one rotated key, which all heads share.

    `expansion` would turn the latent into each head's plain key and then its value. A runner applies the keys' half to
    the queries and the values' half to attention's result, so that the KV stays compressed.
    """

    rank: int
    query_rank: int | None  # if the queries pass through a latent of their own
    plain_size: int  # the first part of a query head
    rotated_size: int  # the rest of it
    value_size: int
    is_interleaved: bool  # RoPE rotates neighbouring elements with each other
    epsilon: float = 1e-6  # of the norms of both latents
    norm: str = "self_attn.kv_a_layernorm"
    expansion: str = "self_attn.kv_b_proj"
    query_norm: str = "self_attn.q_a_layernorm"
    query_expansion: str = "self_attn.q_b_proj"

    @property
    def query_size(self) -> int:
        return self.plain_size + self.rotated_size

    def expansion_values(self, heads: int) -> int:
        """The weights of both expansions."""
        return heads * (self.rank * (self.plain_size + self.value_size) + (self.query_rank or 0) * self.query_size)


@dataclass(frozen=True, slots=True)
class IndexerSpec:
    """Sparse attention. A query sees its best groups of tokens, and the tokens that do not fill a group yet.

    A group's key is the normed mean of its tokens' keys, rotated as its first token is. Its score is the sum over the
    indexer's heads of relu(query . key).
    """

    heads: int
    size: int
    group: int  # tokens
    chosen: int  # groups
    projection: str = "self_attn.indexer.index_qk_proj"  # gives the queries, and then one key
    norms: tuple[str, str] = ("self_attn.indexer.q_layernorm", "self_attn.indexer.k_layernorm")

    @property
    def projected(self) -> Projected:
        return Projected((self.projection,), (self.heads + 1) * self.size)

    @property
    def most_keys(self) -> int:
        return (self.chosen + 1) * self.group - 1
