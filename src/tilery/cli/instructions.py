"""`tilery instructions`."""

from typing import Any

from tilery.api import description, places
from tilery.api import instructions as listing
from tilery.catalog import Target
from tilery.cli import common
from tilery.cli.options import TargetName


def instructions(target: TargetName = "host", as_json: common.Json = False) -> None:
    """List a target's matrix instructions and its limits."""
    chip = listing.target_from(target)
    rows = [description.summary(record, chip) for record in listing.instructions(target)]
    if as_json:
        common.print_json(rows)
        return
    print(f"{chip.name}: {len(rows)} instructions; {_limits(chip)}\n")
    print(places.table([("instruction", "MxNxK", "A", "B", "D", "cycles", ""), *map(_row, rows)]))


def _limits(chip: Target) -> str:
    if chip.is_cpu:
        tiles = ", 8 tile registers of 16 rows of 64 bytes" * ("amx-tile" in chip.features)
        return f"{chip.registers} vector registers of {chip.vector_bytes} bytes{tiles}"
    return (
        f"waves of {' or '.join(map(str, chip.waves))}; {chip.registers} registers for a lane, "
        f"of {chip.register_file_bytes >> 10} KiB in a compute unit; a workgroup has up to "
        f"{chip.workgroup_threads} threads and {chip.scratch_bytes >> 10} KiB of shared memory"
    )


def _row(facts: dict[str, Any]) -> tuple[object, ...]:
    kinds = [f"{facts['blocks']} blocks"] * (facts["blocks"] > 1) + [x for x in ("sparse", "scaled") if facts[x]]
    shape, types = "x".join(str(facts[x]) for x in "mnk"), ("/".join(facts[f"{x}_types"]) for x in "ab")
    return facts["name"], shape, *types, facts["d"], facts["cycles"] or "", ", ".join(kinds)
