"""`tilery targets`."""

from tilery.catalog import TARGETS
from tilery.cli.common import Json, print_json, print_table
from tilery.runtime.host import can_run, host_target


def targets(as_json: Json = False) -> None:
    """List the chips that Tilery compiles for, and which of them this machine can run."""
    rows = [
        {
            "name": name,
            "architecture": target.architecture,
            "processor": target.processor,
            "runs_here": can_run(target),
            "features": target.features,
            "aliases": target.aliases,
            **target.limits,
        }
        for name, target in {"host": host_target(), **TARGETS}.items()
    ]
    if as_json:
        print_json(rows)
        return
    print_table(
        ("target", "architecture", "runs here", "also called"),
        (
            (name, target.architecture, "yes" if can_run(target) else "", ", ".join(target.aliases))
            for name, target in TARGETS.items()
        ),
    )
    print(f"\nhost is {host_target().processor}, with {', '.join(host_target().features)}")
