"""The blocks that work on each token by itself: an MLP, a mixture of experts, and Gemma 4's per-layer inputs."""

import torch
from torch import Tensor

from warmchat.models.spec.feed_forward import LAYER_INPUT_TABLE, ExpertsSpec, LayerInputsSpec, MlpSpec
from warmchat.models.weights.experts import DOWN, first_parameter, gates_first
from warmchat.runners.cuda.fused.embeddings import look_up
from warmchat.runners.cuda.fused.step import StepContext
from warmchat.runners.cuda.fused.weights import Weights
from warmchat.runners.cuda.matrix import Matrix
from warmchat.runners.cuda.ops.experts import route, sum_experts
from warmchat.runners.cuda.ops.matmul import Epilogue, finish, multiply_experts
from warmchat.runners.cuda.ops.norms import rms_norm


class Mlp:
    def __init__(self, weights: Weights, mlp: MlpSpec, prefix: str) -> None:
        self._epilogue = Epilogue(mlp.activation)
        self._gate_up = weights.projection(prefix, mlp.projected, weights.spec.hidden)
        self._down = weights.linear(prefix, mlp.down, mlp.width, weights.spec.hidden)

    def __call__(self, step: StepContext, inputs: Tensor) -> Tensor:
        return self._down(self._gate_up(inputs, self._epilogue))


class Experts:
    """With the layer's own MLP, if it has one."""

    def __init__(self, weights: Weights, experts: ExpertsSpec, mlp: Mlp | None, prefix: str) -> None:
        hidden, count, module = weights.spec.hidden, experts.count, prefix + experts.module
        self._spec, self._mlp, self._epsilon = experts, mlp, weights.spec.norm_epsilon
        self._epilogue = Epilogue(experts.activation, experts.limit)
        self._router = weights.projection(prefix, experts.projected, hidden)
        bias = experts.selection_bias
        self._selection_bias = weights.vector(prefix + bias, count) if bias else None
        self._scales = torch.full((count,), experts.scale, device=weights.device, dtype=torch.float32)
        if experts.scales:
            self._scales *= weights.vector(prefix + experts.scales, count)
        up_outputs = self._epilogue.halves * experts.width
        self._up = self._matrix(weights, f"{module}.{first_parameter(experts)}", hidden, up_outputs)
        self._down = self._matrix(weights, f"{module}.{DOWN}", experts.width, hidden)
        if norms := experts.norms:
            self._router_gains = weights.vector(prefix + norms.router, hidden) * hidden**-0.5
            self._gains_before, self._gains_after, self._gains_after_mlp = (
                weights.gains(prefix, norm, hidden) for norm in (norms.before, norms.after, norms.after_mlp)
            )

    def __call__(self, step: StepContext, inputs: Tensor) -> Tensor:
        shared = self._mlp(step, inputs) if self._mlp else None
        if not self._spec.norms:
            return self._mix(step, inputs, inputs, shared)
        assert shared is not None
        router_inputs = rms_norm(step.residual, self._router_gains, self._epsilon)
        mixed = self._mix(step, router_inputs, rms_norm(step.residual, self._gains_before, self._epsilon), None)
        shared = rms_norm(shared, self._gains_after_mlp, self._epsilon)
        return shared + rms_norm(mixed, self._gains_after, self._epsilon)

    def _mix(self, step: StepContext, router_inputs: Tensor, inputs: Tensor, shared: Tensor | None) -> Tensor:
        experts, logits = self._spec, self._router(router_inputs)
        routing = route(logits, experts, self._selection_bias, self._scales, step.fields.token_items)
        results = multiply_experts(multiply_experts(inputs, *self._up, routing, self._epilogue), *self._down, routing)
        return sum_experts(results, routing, shared, logits[:, experts.count] if experts.shared_gate else None)

    def _matrix(self, weights: Weights, name: str, inputs: int, outputs: int) -> tuple[Matrix, Tensor | None]:
        experts, bias = self._spec, None
        if weights.has(f"{name}_bias"):
            bias = weights.vector(f"{name}_bias", experts.count * outputs).view(experts.count, -1)
            if experts.is_transposed and not name.endswith(DOWN):
                bias = gates_first(bias)
        return weights.matrix(name, inputs, experts.count * outputs), bias


class LayerInputs:
    """Makes each token's vector for each layer."""

    def __init__(self, weights: Weights, inputs: LayerInputsSpec) -> None:
        spec = weights.spec
        self._spec, self._width, outputs = spec, inputs.width, len(spec.layers) * inputs.width
        self._padding_token = inputs.padding_token
        self._table = weights.matrix(f"{LAYER_INPUT_TABLE}.weight", outputs)
        self._projection = weights.linear("", inputs.projection, spec.hidden, outputs)
        self._gains = weights.gains("", inputs.projection_norm, inputs.width)

    def __call__(self, tokens: Tensor, hidden: Tensor, placeholders: Tensor | None) -> Tensor:
        """`[token, layer, width]`. `placeholders` are indices of tokens."""
        if placeholders is not None:
            tokens = tokens.index_fill(0, placeholders, self._padding_token)
        projected = self._projection(hidden) * self._spec.hidden**-0.5
        normed = rms_norm(projected.view(-1, self._width), self._gains, self._spec.norm_epsilon)
        looked_up = look_up(self._table, tokens, hidden.dtype) * self._width**0.5
        mixed: Tensor = (normed.view_as(looked_up) + looked_up) * 0.5**0.5
        return mixed.view(len(tokens), -1, self._width)


class LayerInputMlp:
    """The small MLP that one layer's vector gates."""

    def __init__(self, weights: Weights, inputs: LayerInputsSpec, index: int) -> None:
        prefix, hidden = weights.spec.layer_prefix(index), weights.spec.hidden
        self._index, self._epilogue = index, Epilogue(inputs.activation)
        self._gate = weights.linear(prefix, inputs.gate, hidden, inputs.width)
        self._output = weights.linear(prefix, inputs.output, inputs.width, hidden)

    def __call__(self, step: StepContext, inputs: Tensor) -> Tensor:
        assert step.layer_inputs is not None
        gate_up = torch.cat([self._gate(inputs), step.layer_inputs[:, self._index]], dim=1)
        return self._output(finish(gate_up[None], self._epilogue, inputs.dtype))
