"""Targets and instructions as data. The only place where an instruction's name is written."""

from functools import cache
from importlib import import_module
from types import ModuleType

from tilery.catalog.operands import Cell, Fragment
from tilery.catalog.records import Instruction, Intrinsic, Support
from tilery.catalog.targets import TARGETS, Target, named_target

__all__ = [
    "TARGETS", "Cell", "Fragment", "Instruction", "Intrinsic", "Support", "Target", "instructions", "named_target",
    "support",
]  # fmt: skip

# Each family's module, and the architectures or features that call for it.
_FAMILIES = {
    "x86": {"x86"},
    "arm": {"arm"},
    "amx": {"amx-tile"},
    "mfma": {"cdna1", "cdna2", "cdna3", "cdna4"},
    "wmma": {"rdna3", "rdna4"},
    "mma_sync": {"nvidia"},
    "wgmma": {"sm_90a"},
}


def _families(target: Target) -> list[ModuleType]:
    traits = {target.architecture, *target.features}
    return [import_module(f"tilery.catalog.{name}") for name, wanted in _FAMILIES.items() if traits & wanted]


@cache
def instructions(target: Target) -> tuple[Instruction, ...]:
    """Every record that `target` has. A family's records are built on first use."""
    return tuple(record for family in _families(target) for record in family.INSTRUCTIONS if record.runs_on(target))


@cache
def support(target: Target) -> tuple[Support, ...]:
    """The instructions that move the data of `target`'s matrix engine."""
    records = (record for family in _families(target) for record in getattr(family, "SUPPORT", ()))
    return tuple(record for record in records if set(record.needs) <= set(target.features))
