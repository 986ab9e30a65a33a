"""A tensor that stands in for a weight of a transformers model, and holds no values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

# What can be asked of a tensor without its values. Each is a method, or a property's getter.
METADATA = {"shape", "dtype", "device", "ndim", "requires_grad", "grad_fn", "size", "dim", "numel", "is_floating_point"}
PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)

Layer = Callable[[Tensor], Tensor]


class Weight(Tensor):
    """The uses that `product` and `look_up` cover go to them. Any other use gets floats from `read`.

    So a family's code works whatever it does with its weights, and the usual ways take no floats.
    """

    _is_param = True  # torch then takes it for a `Parameter`
    read: Callable[[], Tensor]
    is_transposed: bool  # it is [input, output]
    product: Layer | None = None  # from [..., input] to [..., output]
    look_up: Layer | None = None  # from indices to rows

    @staticmethod
    def of(shape: Sequence[int], *, is_transposed: bool = False) -> "Weight":
        # Code that got past `__torch_function__` would compute NaNs, which fail the start-up check.
        weight = torch.full((), torch.nan).expand(*shape).as_subclass(Weight)
        weight.is_transposed = is_transposed
        return weight

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = (function.__self__ if function.__name__ == "__get__" else function).__name__
        if name in METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        if name == "T" and args[0].product:
            return args[0].transposed()
        if (result := _without_floats(function, args, kwargs or {})) is not None:
            return result
        args, kwargs = tree_map_only(Weight, lambda weight: weight.read(), (args, kwargs or {}))
        return function(*args, **kwargs)

    def transposed(self) -> "Weight":
        other = Weight.of(self.shape[::-1], is_transposed=not self.is_transposed)
        other.read, other.product = lambda: self.read().T, self.product
        return other


def _without_floats(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    """The call's result, if it is a lookup in a `Weight` or a product with one."""
    if function is functional.embedding:
        indices, table = args[:2]
        return table.look_up(indices) if table.look_up and kwargs.get("max_norm") is None else None
    if function is functional.linear and not kwargs:
        inputs, weight, bias = (*args, None)[:3]
    elif function is torch.addmm and not kwargs:
        bias, inputs, weight = args
    elif function in PRODUCTS and not kwargs:
        inputs, weight, bias = *args, None
    else:
        return None
    if not (isinstance(weight, Weight) and weight.product) or type(inputs) is not Tensor:
        return None
    if weight.is_transposed == (function is functional.linear):  # the product is over the matrix's outputs
        return None
    outputs = weight.product(inputs)
    return outputs if bias is None else outputs.add_(bias)
