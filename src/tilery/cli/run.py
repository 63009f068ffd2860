"""`tilery run`."""

from dataclasses import asdict
from typing import Annotated

from typer import Exit, Option

from tilery.catalog import TARGETS, Target
from tilery.cli import common
from tilery.cli.trial import Case, Outcome, try_case
from tilery.errors import TileryError
from tilery.runtime.host import can_run, host_target, resolve_target
from tilery.runtime.threads import get_num_threads

SHOWCASE = (
    Case(1024, 1024, 1024, "f32"),
    Case(8, 4096, 4096, "f32"),
    Case(8, 4096, 4096, "bf16", bias=True, activation="gelu"),
    Case(1, 4096, 4096, "bf16", "mxfp4"),
    Case(1, 4096, 4096, "bf16", "int4", precision="int8"),
    Case(32, 4096, 4096, "u8", "i8"),
)


def run(
    target: Annotated[str, Option(help="A chip from `tilery targets`, or all that this machine can run.")] = "host",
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
    rows, columns, depth = (512 if size is None else size for size in (m, n, k))
    cases = [Case(rows, columns, depth, a, b, out, bias, activation, precision)]
    outcomes = [
        try_case(case, chip) for chip in _chips(target) for case in (SHOWCASE if plain and target == "host" else cases)
    ]
    if as_json:
        common.print_json([asdict(outcome) for outcome in outcomes])
    else:
        headings = ("target", "product", "instruction", "error", "time", "Gop/s", "vs NumPy")
        common.print_table(headings, map(_row, outcomes))
        print(
            f"\nRan on this machine's hardware ({host_target().processor}), on up to {get_num_threads()} threads, "
            "with B packed.\nThe error is against float64. NumPy multiplies the same values as float32 or float64."
        )
    if not all(outcome.passed for outcome in outcomes):
        raise Exit(1)


def _chips(name: str) -> list[Target]:
    if name.lower() == "all":
        return [host_target(), *filter(can_run, TARGETS.values())]
    chip = resolve_target(name)
    if not can_run(chip):
        raise TileryError(
            f"this machine cannot run {chip.name}'s code, and there is no emulator yet; "
            f"`tilery compile --target {chip.name}` shows the kernel"
        )
    return [chip]


def _row(outcome: Outcome) -> tuple[str, ...]:
    return (
        outcome.target,
        outcome.product,
        outcome.instruction,
        f"{outcome.error:.0e} {'ok' if outcome.passed else 'FAILED'}".replace("0e+00", "0"),
        f"{outcome.seconds * 1e3:.3g} ms",
        f"{outcome.gigaops:.0f}",
        f"{outcome.numpy_seconds / outcome.seconds:.2f}x",
    )
