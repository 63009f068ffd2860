"""What code that reads an accelerated layer's `.weight` gets."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tilery.errors import TileryError


class PreparedWeight(Tensor):
    """A tensor with the weight's shape and type, but no memory. Its values are unpacked for each use.

    Views of it are such tensors too, so that a write through any of them is refused and not lost.
    """

    layer: Any
    values: Callable[[], Tensor]
    is_whole: bool

    @staticmethod
    def of(layer: Any, shape: tuple[int, ...]) -> PreparedWeight:
        like = torch.empty(shape, dtype=layer.stand_in.dtype, device="meta")
        return PreparedWeight._like(like, layer, layer.plain_weight, is_whole=True)

    @staticmethod
    def _like(like: Tensor, layer: Any, values: Callable[[], Tensor], is_whole: bool) -> PreparedWeight:
        made: PreparedWeight = Tensor._make_wrapper_subclass(
            PreparedWeight,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=like.dtype,
            device=layer.stand_in.device,
        )
        made.layer, made.values, made.is_whole = layer, values, is_whole
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PreparedWeight({self.values()!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.values().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.values()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.numpy, Tensor.tolist, Tensor.__array__):  # these would read the missing memory
            return func(args[0].values(), *args[1:], **kwargs)
        if getattr(func, "__name__", "") == "__set__" or func is Tensor.requires_grad_:
            raise _read_only()
        weight = args[1] if func is torch.nn.functional.linear and len(args) > 1 else None
        if isinstance(weight, cls) and weight.is_whole and weight.layer.transposed:
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            if bias is weight.layer.bias:
                return weight.layer.forward(args[0])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        parameters = func._schema.arguments
        given = {**dict(zip((each.name for each in parameters), args, strict=False)), **kwargs}
        for each in parameters:
            if each.alias_info and each.alias_info.is_write:
                tree_map_only(cls, _refuse_write, given.get(each.name))
        if func.is_view and isinstance(args[0], cls):
            return args[0]._view(lambda base: func(base, *args[1:], **kwargs))
        message = "this model uses an accelerated layer's .weight directly, and each such use unpacks it, slowly"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        args, kwargs = tree_map_only(cls, lambda weight: weight.values(), (args, kwargs))
        return func(*args, **kwargs)

    def _view(self, take: Callable[[Tensor], Any]) -> Any:
        shaped = take(torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta"))
        if isinstance(shaped, Tensor):
            return self._like(shaped, self.layer, lambda: take(self.values()), is_whole=False)
        return [self._view(lambda base, at=at: take(base)[at]) for at in range(len(shaped))]  # type: ignore[misc]


def _read_only() -> TileryError:
    return TileryError(
        "an accelerated weight cannot be changed in place; assign a new nn.Parameter, or load_state_dict"
    )


def _refuse_write(_: Tensor) -> Tensor:
    raise _read_only()
