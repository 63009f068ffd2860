"""`tilery run`."""

import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from tilery.catalog import TARGETS
from tilery.cli import common
from tilery.cli.options import Product, with_product
from tilery.errors import TileryError

if TYPE_CHECKING:
    from tilery.cli.trial import Outcome

HARDWARE_SIZE, EMULATED_SIZE = 512, 128
SHOWCASE = (
    Product(1024, 1024, 1024, "f32"),
    Product(8, 4096, 4096, "f32"),
    Product(8, 4096, 4096, "bf16", bias=True, activation="gelu"),
    Product(1, 4096, 4096, "bf16", "mxfp4"),
    Product(1, 4096, 4096, "bf16", "int4", precision="int8"),
    Product(32, 4096, 4096, "u8", "i8"),
)


@with_product
def run(
    *,
    target: Annotated[
        str, Option(metavar="NAME", help="A chip from `tilery targets`, or all. One that is not here is emulated.")
    ] = "host",
    product: Product,
    as_json: common.Json = False,
) -> None:
    """Compile a matmul, run it, check it against float64, and time it beside NumPy."""
    from tilery.cli.trial import try_case
    from tilery.runtime.host import can_run, host_target, real_host, resolve_target
    from tilery.runtime.threads import get_num_threads

    target, threads = target.strip().lower(), get_num_threads()
    chips = [host_target(), *TARGETS.values()] if target == "all" else [resolve_target(target)]
    outcomes, refusals = [], {}
    for chip in chips:
        asked = product.sized(HARDWARE_SIZE if can_run(chip) else EMULATED_SIZE)
        if asked.a is None and asked.b is None and not chip.is_cpu:
            asked = asked._replace(a="f16")  # most GPUs have no f32 engine
        cases = SHOWCASE if (product, target) == (Product(), "host") else [asked]
        try:
            outcomes += [try_case(case, chip) for case in cases]
        except TileryError as error:
            refusals[chip.name] = error
    if not outcomes:
        raise next(iter(refusals.values()))
    if as_json:
        common.print_json([asdict(outcome) for outcome in outcomes])
    else:
        _print(outcomes, f"({real_host().processor}), on up to {threads} threads")
    for name, reason in refusals.items():
        print(f"Left out {name}: {reason}", file=sys.stderr)
    if not all(outcome.passed for outcome in outcomes):
        raise Exit(1)


def _print(outcomes: list[Outcome], host: str) -> None:
    headings = ("target", "ran on", "product", "instruction", "error", "time", "Gop/s", "vs NumPy")
    common.print_table(headings, map(_row, outcomes))
    places = {outcome.ran_on for outcome in outcomes}
    print("\nThe error is against float64.")
    if "hardware" in places:
        print(f"Ran on this machine's hardware {host}, with B packed.")
        print("NumPy multiplies the same values as float32 or float64.")
        if any(outcome.disturbed for outcome in outcomes):
            print("? Other programs kept this one waiting, which slows NumPy most. Time it again on a quiet machine.")
    if "emulator" in places:
        print("What is not here ran in the emulator, with all its checks on. That time says nothing of the chip's.")
    for outcome in outcomes:
        if (counts := outcome.counts) and counts["global_bytes"] and len(outcomes) == 1:
            print(
                f"No finding. {counts['matrix_instructions']:,} matrix instructions, {counts['bank_conflicts']:,} bank "
                f"conflicts, {counts['global_transactions']:,} global-memory transactions."
            )
        if outcome.finding:
            print(f"\n{outcome.finding}")


def _row(outcome: Outcome) -> tuple[str, ...]:
    error = "" if outcome.error is None else f"{outcome.error:.0e} ".replace("0e+00", "0")
    return (
        outcome.target,
        outcome.ran_on,
        outcome.product,
        outcome.instruction,
        error + ("ok" if outcome.passed else "FAILED"),
        f"{outcome.seconds * 1e3:.3g} ms" if outcome.seconds < 0.9995 else f"{outcome.seconds:.1f} s",
        "" if outcome.gigaops is None else f"{outcome.gigaops:.0f}",
        ""
        if outcome.numpy_seconds is None
        else f"{outcome.numpy_seconds / outcome.seconds:.2f}x" + "?" * outcome.disturbed,
    )
