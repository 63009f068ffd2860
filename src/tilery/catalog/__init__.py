"""Targets and instructions as data. The only place where an instruction's name is written."""

from functools import cache

from tilery.catalog.records import Fragment, Instruction, Intrinsic
from tilery.catalog.targets import TARGETS, Target, named_target

__all__ = ["TARGETS", "Fragment", "Instruction", "Intrinsic", "Target", "instructions", "named_target"]


@cache
def instructions(target: Target) -> tuple[Instruction, ...]:
    """Every instruction that `target` has. An architecture's records are built on first use."""
    from importlib import import_module

    records = import_module(f"tilery.catalog.{target.architecture}").INSTRUCTIONS
    return tuple(record for record in records if record.runs_on(target))
