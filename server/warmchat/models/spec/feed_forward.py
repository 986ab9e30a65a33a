"""The parts of a `ModelSpec` that work on each token by itself."""

from dataclasses import dataclass
from typing import Literal

from warmchat.models.spec.projections import Projected

# The last two: relu(up) ** 2, with no gate; and (up + 1) * gate * sigmoid(SWIGLU_SLOPE * gate), after clamping both.
Activation = Literal["silu", "gelu_tanh", "relu2", "clamped_swiglu"]
SWIGLU_SLOPE = 1.702
LAYER_INPUT_TABLE = "model.embed_tokens_per_layer"  # see `LayerInputsSpec`


@dataclass(frozen=True, slots=True)
class ExpertNorms:
    """Norms that keep a layer's experts apart from its MLP."""

    router: str  # a parameter: gains that are divided by the root of the hidden size
    before: str
    after: str
    after_mlp: str


@dataclass(frozen=True, slots=True)
class ExpertsSpec:
    """A router chooses MLPs for each token, and weights their results by its softmax."""

    count: int
    chosen: int
    width: int
    activation: Activation
    normalised: bool = True  # the softmax is over the chosen experts alone
    router: str = "mlp.gate"
    module: str = "mlp.experts"  # has the parameters that `experts.py` names
    shared_gate: str | None = None  # its sigmoid multiplies the result of the layer's own MLP
    is_sigmoid: bool = False  # each expert's score is a sigmoid, in place of the softmax
    selection_bias: str | None = None  # a parameter that is added to those sigmoids, only to choose by them
    groups: int = 1  # experts are chosen only from the `chosen_groups` whose two best scores have the largest sum
    chosen_groups: int = 1
    scales: str | None = None  # a parameter that multiplies each expert's weight
    scale: float = 1.0
    limit: float = 0.0  # of a clamped SwiGLU
    is_transposed: bool = False  # the parameters are [expert, input, output], with gate and up outputs in turn
    norms: ExpertNorms | None = None

    @property
    def is_gated(self) -> bool:
        return self.activation != "relu2"

    @property
    def projected(self) -> list[Projected]:
        router = Projected((self.router,), self.count, is_exact=True)
        return [router, Projected((self.shared_gate,), 1, is_exact=True)] if self.shared_gate else [router]


@dataclass(frozen=True, slots=True)
class MlpSpec:
    """Computes down(activation(gate(x)) * up(x))."""

    width: int
    activation: Activation
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # their outputs are joined, the gate's first
    down: str = "mlp.down_proj"

    @property
    def is_gated(self) -> bool:
        return self.activation != "relu2"

    @property
    def projected(self) -> list[Projected]:
        return [Projected(self.gate_up, (1 + self.is_gated) * self.width)]


@dataclass(frozen=True, slots=True)
class LayerInputsSpec:
    """Each token has a vector for each layer, from a table and from a projection of its embedding.

    A layer ends by adding norm(output(activation(gate(x)) * vector)) to the residual stream.
    """

    width: int
    activation: Activation
    padding_token: int  # a placeholder has its row of the table
    projection: str = "model.per_layer_model_projection"
    projection_norm: str = "model.per_layer_projection_norm"
    gate: str = "per_layer_input_gate"
    output: str = "per_layer_projection"
    norm: str = "post_per_layer_input_norm"
