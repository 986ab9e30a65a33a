"""A draft head: a few layers that guess a model's next tokens from its last hidden state.

The head's input is the model's embedding of a token, followed by the model's hidden state at the position before it.
Its output includes a hidden state of that width, which stands in for the model's when it drafts a further token.
"""

from dataclasses import dataclass

INPUT_PROJECTION, OUTPUT_PROJECTION = "pre_projection", "post_projection"
EMBEDDING_NORM, HIDDEN_NORM = "enorm", "hnorm"
CENTROIDS, TOKEN_ORDER = "masked_embedding.centroids", "masked_embedding.token_ordering"


@dataclass(frozen=True, slots=True)
class MtpSpec:
    """A multi-token prediction layer. It norms both halves of its input, has KV, and uses the model's output head."""

    target_hidden: int


@dataclass(frozen=True, slots=True)
class AssistantSpec:
    """Gemma 4's assistant. It attends to the model's KV, and has its own output head."""

    target_hidden: int
    target_layers: tuple[int, ...]  # for each of its layers, the model's layer whose KV that reads
    # If it has centroids, each stands for an equal share of TOKEN_ORDER, and only the best few shares get logits.
    clusters: int = 0
    chosen_clusters: int = 0


DraftHeadSpec = MtpSpec | AssistantSpec
