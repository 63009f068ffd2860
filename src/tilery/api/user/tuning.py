"""Tuning the constants of a user's kernel."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tilery.api.tuning import search
from tilery.api.tuning.estimate import issue_cost
from tilery.api.tuning.search import Fields, Run, Trial, Tuning
from tilery.api.tuning.winners import Choice
from tilery.api.user.compiled import CompiledKernel
from tilery.api.user.signature import EMPTY, Signature
from tilery.errors import TileryError, unknown
from tilery.runtime import arrays


def checked_choices(choices: Mapping[str, Sequence[int | str]], signature: Signature) -> Fields:
    for name, values in choices.items():
        if name not in signature.constants:
            raise unknown(f"keyword-only parameter of {signature.name}:", name, signature.constants)
        if not isinstance(values, tuple | list | range) or not all(isinstance(each, int | str) for each in values):
            raise TileryError(f"the choices for {name} must be a tuple of ints or strings, not {values!r}")
        if signature.constants[name] is EMPTY:
            raise TileryError(f"{name} has choices, so it needs a default for calls that have not been tuned")
    return {name: tuple(values) for name, values in choices.items()}


def identity(body: Callable[..., object], signature: Signature) -> str:
    """What a winner is stored under. It changes when the function's own code does."""
    return f"{signature.name} {signature.text} {hashlib.sha256(body.__code__.co_code).hexdigest()}"


def race(
    launch: Callable[..., Any], signature: Signature, bound: dict[str, Any], fields: Fields, seconds: float
) -> Tuning:
    """Each candidate gets its own copy of the outputs, so the caller's stay as they are."""
    is_new = _novelty(bound)

    def start(choice: Choice) -> Run:
        outputs = {name: _copy(bound[name], name) for name in signature.outputs if bound[name] is not None}
        return partial(launch, **bound | outputs | choice)

    is_right = search.like(start({})())
    return search.race(fields, lambda choice: start(choice) if is_new(choice) else None, is_right, seconds, "Tuning")


def rank(compile: Callable[..., CompiledKernel], signature: Signature, fields: Fields, seconds: float) -> Tuning:
    is_new = _novelty(signature.constants)

    def attempt(choice: Choice) -> Trial | None:
        return Trial(choice, issue_cost(compile(**choice).report)) if is_new(choice) else None

    return search.rank(fields, attempt, seconds)


def _novelty(defaults: Mapping[str, Any]) -> Callable[[Choice], bool]:
    seen: list[Choice] = []

    def is_new(choice: Choice) -> bool:
        seen.append({name: value for name, value in choice.items() if value != defaults[name]})
        return seen[-1] not in seen[:-1]

    return is_new


def _copy(array: Any, name: str) -> Any:
    return array.clone() if arrays.is_tensor(arrays.require_writable(array, name)) else array.copy("K")
