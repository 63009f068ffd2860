"""`accelerate`: finding a model's linear layers, and converting those that can be."""

import sys
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import nn

from tilery.errors import TileryError
from tilery.scaled_formats import quantizable
from tilery.torch.layers import FLOATS, Conv1D, Layer, Linear, runs_on


def accelerate[Model: nn.Module](model: Model, weights: str | None = None, *, quiet: bool = False) -> Model:
    """Convert `model`'s nn.Linear and Conv1D layers in place, and return it.

    Their weights are packed, which changes no value, or quantized to the format that `weights` names. Unless
    `quiet`, this tells on standard error what it converted, and what it left and why.
    """
    if not isinstance(model, nn.Module):
        raise TileryError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}")
    format = None if weights is None else quantizable(weights).name
    outcomes: dict[str, list[str]] = defaultdict(list)
    groups: dict[tuple[int, type[Layer]], list[tuple[str, Any]]] = defaultdict(list)  # layers that share a weight
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear) and type(module).__name__ != "Conv1D":
            continue
        kind: type[Layer] = Linear if isinstance(module, nn.Linear) else Conv1D
        if reason := _reason_to_leave(module):
            outcomes[f"left, because {reason}"].append(name)
        else:
            groups[id(module.weight), kind].append((name, module))
    owners = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))

    for (weight, kind), members in groups.items():
        # A packed copy would double the memory of a weight that some other module keeps, and break the tie.
        shared = "another module shares the weight" if owners[weight] > len(members) else None
        in_place = "GPU kernels need no packing" if members[0][1].weight.is_cuda else shared
        kind.convert([module for _, module in members], format, in_place=bool(in_place and not format))
        done = f"read in place, because {in_place}" if in_place else "packed"
        outcomes[f"quantized to {format}" if format else done] += [name for name, _ in members]
    if not quiet:
        lines = [f"{_listed(names)} {outcome}" for outcome, names in outcomes.items()]
        print(
            *(f"tilery: {line}" for line in lines or ["this model has no nn.Linear or Conv1D"]),
            sep="\n",
            file=sys.stderr,
        )
    return model


def _reason_to_leave(module: Any) -> str | None:
    if isinstance(module, Layer):
        return "it is accelerated already"
    is_hugging_faces = type(module).__module__ == "transformers.pytorch_utils"
    if type(module).__name__ == "NonDynamicallyQuantizableLinear":
        return "its parent reads the weight and never calls it"
    if not (type(module) is nn.Linear or is_hugging_faces) or "forward" in vars(module):
        return "it has a class or a forward of its own"
    weight = module.weight
    if type(weight) is not nn.Parameter or weight.layout != torch.strided:
        return "its weight is not a plain parameter"
    if weight.dtype not in FLOATS:
        return f"its weight is {weight.dtype}"
    return None if runs_on(weight) else f"its weight is on {weight.device}"


def _listed(names: list[str]) -> str:
    shown = ", ".join(name or "the model" for name in names[:2]) + (", ..." if len(names) > 2 else "")
    return f"{len(names)} layer{'s' * (len(names) > 1)} ({shown})"
