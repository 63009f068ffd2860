"""`tilery targets`."""

from tilery.catalog import TARGETS
from tilery.catalog.evidence import evidence
from tilery.cli.common import Json, print_json, print_table


def targets(as_json: Json = False) -> None:
    """List the chips that Tilery compiles for, how far each one's code has been run, and which run here."""
    from tilery.runtime.host import can_run, host_target

    if as_json:
        print_json(
            [
                {
                    "name": name,
                    "architecture": target.architecture,
                    "processor": target.processor,
                    "runs_here": can_run(target),
                    "evidence": None if name == "host" else evidence(target)._asdict(),
                    "features": target.features,
                    "aliases": target.aliases,
                    **target.limits,
                }
                for name, target in {"host": host_target(), **TARGETS}.items()
            ]
        )
        return
    host = host_target()
    print_table(
        ("target", "architecture", "runs here", "evidence", "also called"),
        (
            (name, target.architecture, "yes" * can_run(target), evidence(target).level, ", ".join(target.aliases))
            for name, target in TARGETS.items()
        ),
    )
    print()
    print_table(("target", "detail"), ((name, evidence(x).detail) for name, x in TARGETS.items() if evidence(x).detail))
    print(f"\nhost is {host.processor}, with {', '.join(host.features)}")
