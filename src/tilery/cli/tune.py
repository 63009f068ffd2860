"""`tilery tune`."""

import sys
import warnings
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from tilery.cli import common, options

if TYPE_CHECKING:
    from tilery.api.tuning.search import Trial, Tuning
    from tilery.api.tuning.winners import Choice

SHOWN = 10


@options.with_product
def tune(
    kernel: options.KernelName = None,
    *,
    target: options.TargetName = "host",
    product: options.Product,
    b_layout: options.BLayout = "kn",
    settings: options.Settings = None,
    seconds: Annotated[float, Option(help="Try no more candidates after this long.")] = 30,
    as_json: common.Json = False,
) -> None:
    """Search for a faster schedule: of a matmul, 1024 each way unless you say otherwise, or of your kernel."""
    options.require_apart(kernel, settings, product, b_layout != "kn")
    from tilery.api.tuning import matmul, search, winners
    from tilery.cli import kernels, searches
    from tilery.runtime.host import can_run, host_target, resolve_target, standing_in_for
    from tilery.runtime.threads import get_num_threads

    search.require_seconds(seconds)
    chip, host = resolve_target(target), host_target()
    gpu = None if chip.is_cpu else searches.find_gpu(chip)
    is_here = can_run(chip) or gpu is not None
    with (
        standing_in_for(chip if can_run(chip) else host),
        redirect_stdout(sys.stderr),  # what the kernel's file prints is no part of the output
        warnings.catch_warnings(record=True) as warned,
    ):
        warnings.simplefilter("always", winners.NotStored)
        if kernel is not None:
            loaded = kernels.load(kernel)
            types, values = kernels.arguments(loaded, product, options.fields(settings))
            if is_here:
                found = searches.of_kernel(loaded, target, types, values, seconds, gpu)
            else:
                found = loaded.rank(target, types, seconds, **values)
        elif is_here:
            found = searches.of_matmul(product.sized(1024), target, b_layout, seconds, gpu)
        else:
            found = matmul.rank(target, seconds=seconds, b_layout=b_layout, **product.sized(1024)._asdict())
    for warning in warned:
        print(f"tilery: warning: {warning.message}", file=sys.stderr)
    stored = is_here and not any(each.category is winners.NotStored for each in warned)
    if as_json:
        summary = {"target": chip.name, "ranked_by": "hardware" if is_here else "static report", "stored": stored}
        trials = [each._asdict() for each in found.trials]
        common.print_json(summary | {"winner": found.winner, "gain": found.gain, "trials": trials})
    else:
        _print(found, chip.name, f"{get_num_threads()} threads" if chip.is_cpu else str(gpu), stored)
        if stored and chip.is_cpu and chip is not host:
            print(f"That holds only under TILERY_TARGET={chip.name}.")
    if any(each.is_wrong for each in found.trials):
        raise Exit(1)


def _print(found: Tuning, target: str, where: str, stored: bool) -> None:
    default = next(each for each in found.trials if not each.choice)
    shown = [each for at, each in enumerate(found.trials) if at < SHOWN or each is default or each.is_wrong]

    def row(each: Trial) -> tuple[str, ...]:
        if each.failure:
            return _spelled(each.choice), "", f"{'FAILED' if each.is_wrong else 'refused'}: {each.failure}"
        cost = f"{each.cost * 1e3:.3g} ms" if found.measured else f"{each.cost:.3g}"
        return _spelled(each.choice), cost, f"{default.cost / each.cost:.2f}x"

    common.print_table(("schedule", "time" if found.measured else "estimate", "vs default"), map(row, shown))
    ran = sum(not each.failure for each in found.trials)
    if not found.measured:
        print(f"\n{target} is not here, so {ran} candidates were ranked by the static report: none was run or timed.")
        print(f"Nothing was stored. The best on paper is {_spelled(found.winner)}.")
        return
    print(f"\n{ran} candidates were checked, and timed on this machine's hardware ({where}).")
    if not stored:
        print(f"The winner is {_spelled(found.winner)}. Nothing was stored.")
    elif found.winner:
        print(f"Stored {_spelled(found.winner)}. Later calls with these shapes, types and threads use it.")
    else:
        print("None is clearly faster than the default, which is stored as the winner.")


def _spelled(choice: Choice) -> str:
    return ",".join(f"{name}={value}" for name, value in choice.items()) or "default"
