"""Linear layers whose weights are Tilery's operands."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from tilery.api import torch_operators as operators
from tilery.api.matmul import matmul
from tilery.api.packed import pack
from tilery.api.quantize import quantize
from tilery.errors import TileryError
from tilery.runtime.arrays import is_tracing
from tilery.torch.weight import PreparedWeight

FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def runs_on(tensor: Tensor) -> bool:
    return bool(tensor.is_cpu or tensor.is_cuda)


class Layer(nn.Module):
    """A layer is converted by changing its class, so that its hooks, and references to it, stay as they were.

    The weight is either `operand`, or still an ordinary parameter that is read in place. With an operand, the
    empty parameter `stand_in` has the weight's type and `requires_grad`, and follows the model's changes to them.
    """

    transposed: bool  # whether `weight` is N x K
    format: str | None
    operand: Any
    stand_in: nn.Parameter
    bias: Any

    @classmethod
    def convert(cls, modules: Sequence[Any], format: str | None, in_place: bool) -> None:
        """Convert layers that share one weight, and will share one operand."""
        weight = modules[0].weight
        operand = None if in_place else cls._prepared(weight, format)
        for module in modules:
            module.__class__, module.format, module.operand = cls, format, None
            if operand is not None:
                module._adopt(operand, weight)

    @classmethod
    def _prepared(cls, weight: Tensor, format: str | None) -> Any:
        # An operand lives on the host. A GPU gets its own copy when it first multiplies by it.
        right = (weight.T if cls.transposed else weight).detach().cpu()
        return quantize(right, format) if format else pack(right)

    def _adopt(self, operand: Any, like: Tensor) -> None:
        self._parameters.pop("weight", None)
        self.operand, self.stand_in = operand, nn.Parameter(like.new_empty(0), like.requires_grad)

    def forward(self, input: Tensor) -> Any:
        # Parameters are read from their dict: nn.Module's attribute lookup would double this call's overhead.
        parameters, operand = self._parameters, self.operand
        bias, own = parameters.get("bias"), parameters["weight" if operand is None else "stand_in"]
        assert own is not None
        place = "cpu" if input.is_cpu else "cuda"
        if torch.is_autocast_enabled(place) and input.dtype is not torch.float64:
            input = input.to(torch.get_autocast_dtype(place))
        tracked = torch.is_grad_enabled() and (
            input.requires_grad or own.requires_grad or (bias is not None and bias.requires_grad)
        )
        if operand is None:
            if tracked or not runs_on(own):
                return nn.functional.linear(input, own if self.transposed else own.T, bias)
            operand = own.T if self.transposed else own
        elif tracked or is_tracing(input):
            return operators.matmul_prepared(input, operand.handle, bias, None, str(input.dtype), "exact", own)
        return matmul(input, operand, bias=bias, out_dtype=None if input.dtype is own.dtype else input.dtype)

    def plain_weight(self, dtype: torch.dtype | None = None) -> Tensor:
        """A new tensor with the values that this layer multiplies by, shaped as its weight was."""
        right: Tensor = operators.values(self.operand.handle, self.stand_in.new_empty(0, dtype=dtype))
        return right.T.contiguous() if self.transposed else right

    @property
    def weight(self) -> Any:
        if self.operand is None:
            return self._parameters["weight"]
        if is_tracing(self.stand_in):
            return self.plain_weight()
        return PreparedWeight.of(self, self.operand.shape[::-1] if self.transposed else self.operand.shape)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif isinstance(value, PreparedWeight) and value.is_whole:
            self._adopt(value.layer.operand, value.layer.stand_in)
        elif not isinstance(value, nn.Parameter):
            raise TileryError(f"a weight must be an nn.Parameter, not {type(value).__name__}")
        elif self.format:
            self._adopt(self._prepared(value, self.format), value)
        else:  # it may be someone else's too, as when weights are tied again
            self._parameters.pop("stand_in", None)
            self._parameters["weight"], self.operand = value, None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.operand is not None:
            before, after = self.stand_in, fn(self.stand_in.detach())
            if not runs_on(after):
                raise TileryError(f"accelerated weights cannot move to {after.device}; load their state_dict there")
            if after.dtype != before.dtype and not self.format:
                self.operand = self._prepared(fn(self.plain_weight()), None)
        return super()._apply(fn, recurse)  # type: ignore[no-any-return, no-untyped-call]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.operand is not None:
            # Quantized values may need more digits than the layer's own type has.
            exact = self.plain_weight(torch.float32 if self.format else None)
            narrow = exact.to(self.stand_in.dtype)
            destination[f"{prefix}weight"] = narrow if torch.equal(narrow.to(exact.dtype), exact) else exact
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(f"{prefix}stand_in", None)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if self.operand is not None:
            *_, missing, _, errors = rest
            state, key = {**state, f"{prefix}stand_in": self.stand_in}, f"{prefix}weight"
            weight = state.pop(key, None)
            if weight is None:
                missing.append(key)
            elif weight.shape != self.weight.shape:
                errors.append(f"size mismatch for {key}: {tuple(weight.shape)} against {tuple(self.weight.shape)}")
            else:
                self.operand = self._prepared(
                    weight.to("cpu", None if self.format else self.stand_in.dtype), self.format
                )
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        held = "in place" if self.operand is None else self.format or "packed"
        return f"weight={tuple(self.weight.shape)} {held}, bias={self.bias is not None}"


class Linear(Layer, nn.Linear):  # type: ignore[override]
    """What an nn.Linear becomes."""

    transposed = True


class Conv1D(Layer):
    """What Hugging Face's Conv1D, a linear layer with a K x N weight, becomes."""

    transposed = False
