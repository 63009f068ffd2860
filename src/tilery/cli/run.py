"""`tilery run`."""

import sys
from dataclasses import asdict
from typing import Annotated

from typer import Exit, Option

from tilery.catalog import TARGETS
from tilery.cli import common
from tilery.cli.trial import Case, Outcome, try_case
from tilery.errors import TileryError
from tilery.runtime.host import can_run, host_target, resolve_target
from tilery.runtime.threads import get_num_threads

HARDWARE_SIZE, EMULATED_SIZE = 512, 128
SHOWCASE = (
    Case(1024, 1024, 1024, "f32"),
    Case(8, 4096, 4096, "f32"),
    Case(8, 4096, 4096, "bf16", bias=True, activation="gelu"),
    Case(1, 4096, 4096, "bf16", "mxfp4"),
    Case(1, 4096, 4096, "bf16", "int4", precision="int8"),
    Case(32, 4096, 4096, "u8", "i8"),
)


def run(
    target: Annotated[
        str, Option(help="A chip from `tilery targets`, or all. One that is not here is emulated.")
    ] = "host",
    m: common.M = None,
    n: common.N = None,
    k: common.K = None,
    a: common.A = None,
    b: common.B = None,
    out: common.Out = None,
    bias: common.Bias = False,
    activation: common.Activation = None,
    precision: common.Precision = "exact",
    as_json: common.Json = False,
) -> None:
    """Compile a matmul, run it, check it against float64, and time it beside NumPy."""
    plain = (m, n, k, a, b, out, bias, activation, precision) == (*[None] * 6, False, None, "exact")
    chips = [host_target(), *TARGETS.values()] if target.lower() == "all" else [resolve_target(target)]
    outcomes, refusals = [], {}
    for chip in chips:
        usual = HARDWARE_SIZE if can_run(chip) else EMULATED_SIZE
        rows, columns, depth = (usual if size is None else size for size in (m, n, k))
        left = "f16" if a is None and b is None and not chip.is_cpu else a  # most GPUs have no f32 engine
        asked = Case(rows, columns, depth, left, b, out, bias, activation, precision)
        try:
            outcomes += [try_case(case, chip) for case in (SHOWCASE if plain and target == "host" else [asked])]
        except TileryError as error:
            refusals[chip.name] = error
    if not outcomes:
        raise next(iter(refusals.values()))
    if as_json:
        common.print_json([asdict(outcome) for outcome in outcomes])
    else:
        _print(outcomes)
    for name, reason in refusals.items():
        print(f"Left out {name}: {reason}", file=sys.stderr)
    if not all(outcome.passed for outcome in outcomes):
        raise Exit(1)


def _print(outcomes: list[Outcome]) -> None:
    headings = ("target", "ran on", "product", "instruction", "error", "time", "Gop/s", "vs NumPy")
    common.print_table(headings, map(_row, outcomes))
    places = {outcome.ran_on for outcome in outcomes}
    print("\nThe error is against float64.")
    if "hardware" in places:
        print(
            f"Ran on this machine's hardware ({host_target().processor}), on up to {get_num_threads()} threads, "
            "with B packed.\nNumPy multiplies the same values as float32 or float64."
        )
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
        "" if outcome.numpy_seconds is None else f"{outcome.numpy_seconds / outcome.seconds:.2f}x",
    )
