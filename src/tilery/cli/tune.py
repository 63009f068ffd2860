"""`tilery tune`."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Exit, Option

from tilery.api.compile import compile_matmul
from tilery.api.packed import pack
from tilery.api.tuning import matmul
from tilery.api.tuning.search import Trial, Tuning
from tilery.api.tuning.winners import Choice
from tilery.api.user import Kernel
from tilery.catalog import Target
from tilery.cli import common, kernels, trial
from tilery.errors import TileryError
from tilery.formats import Format, element
from tilery.runtime.arrays import numpy_dtype
from tilery.runtime.device import device_of
from tilery.runtime.host import can_run, host_target, resolve_target, standing_in_for
from tilery.runtime.threads import get_num_threads

SHOWN = 10
GPU_DRIVERS = ("/dev/kfd", "/dev/nvidiactl", "/dev/dxg")


def tune(
    kernel: common.KernelName = None,
    target: Annotated[str, Option(help="A chip from `tilery targets`.")] = "host",
    m: common.M = None,
    n: common.N = None,
    k: common.K = None,
    a: common.A = None,
    b: common.B = None,
    out: common.Out = None,
    b_layout: common.BLayout = "kn",
    bias: common.Bias = False,
    activation: common.Activation = None,
    precision: common.Precision = "exact",
    settings: common.Settings = None,
    seconds: Annotated[float, Option(help="Try no more candidates after this long.")] = 30,
    as_json: common.Json = False,
) -> None:
    """Search for a faster schedule: of a matmul, 1024 each way unless you say otherwise, or of your kernel."""
    chip = resolve_target(target)
    gpu = None if chip.is_cpu else _find_gpu(chip)
    is_here = can_run(chip) or gpu is not None
    common.require_apart(kernel, settings, b_layout != "kn" or bias or bool(activation) or precision != "exact")
    with standing_in_for(chip if can_run(chip) else host_target()):
        if kernel:
            loaded = kernels.load(kernel)
            types, values = kernels.arguments(loaded, (m, n, k), (a, b, out), common.fields(settings))
            found = (
                _of_kernel(loaded, target, types, values, seconds, gpu)
                if is_here
                else loaded.rank(target, types, seconds, **values)
            )
        else:
            rows, columns, depth = (1024 if size is None else size for size in (m, n, k))
            case = trial.Case(rows, columns, depth, a, b, out, bias, activation, precision)
            problem = {**case._asdict(), "b_layout": b_layout}
            found = (
                _of_matmul(case, target, b_layout, seconds, gpu)
                if is_here
                else matmul.rank(target, seconds=seconds, **problem)
            )
    if as_json:
        trials = [each._asdict() | {"cost": None if each.failure else each.cost} for each in found.trials]
        summary = {"winner": found.winner, "gain": found.gain if np.isfinite(found.gain) else None}
        common.print_json(
            {"target": chip.name, "ranked_by": "hardware" if is_here else "static report", **summary, "trials": trials}
        )
    else:
        _print(found, chip.name, f"{get_num_threads()} threads" if chip.is_cpu else str(gpu))
    if any(each.is_wrong for each in found.trials):
        raise Exit(1)


def _find_gpu(target: Target) -> Any:
    """PyTorch's device for a GPU of this kind, if there is one. PyTorch is slow to load, so look for a driver first."""
    if not (any(Path(each).exists() for each in GPU_DRIVERS) and find_spec("torch")):
        return None
    torch = import_module("torch")
    tensors = (torch.empty(0).to(f"cuda:{index}") for index in range(torch.cuda.device_count()))
    return next((each.device for each in tensors if device_of(each).target is target), None)


def _moved(operand: Any, gpu: Any) -> Any:
    if gpu is None or not isinstance(operand, np.ndarray):
        return operand
    torch = import_module("torch")
    return torch.from_numpy(operand.view(f"i{operand.itemsize}")).view(getattr(torch, operand.dtype.name)).to(gpu)


def _fetched(result: Any) -> Any:
    if isinstance(result, np.ndarray):
        return result
    return result.cpu().view(import_module("torch").uint8).numpy().view(numpy_dtype(element(result.dtype)))


def _of_matmul(case: trial.Case, target: str, b_layout: str, seconds: float, gpu: Any) -> Tuning:
    compile_matmul(target, **case._asdict(), b_layout=b_layout)  # its refusals come before any operand is made
    made = trial.make_operands(case, resolve_target(target), emulated=False)
    a, b = made.a, made.b
    if isinstance(b, np.ndarray) and b_layout != "kn":
        b = pack(b) if b_layout == "packed" else np.ascontiguousarray(b.T).T
    options: dict[str, Any] = made.options | {"bias": _moved(made.options["bias"], gpu), "seconds": seconds}
    return matmul.tune(_moved(a, gpu), _moved(b, gpu), **options, check=lambda got: made.check(_fetched(got))[1])


def _of_kernel(
    kernel: Kernel, target: str, types: dict[str, str], values: dict[str, Any], seconds: float, gpu: Any
) -> Tuning:
    signature, sizes = kernel.signature, kernel.sizes | values
    if missing := [axis for axis in signature.axes if axis not in sizes]:
        raise TileryError(f"tuning needs every size; add --set {','.join(f'{axis}=N' for axis in missing)}")
    formats: list[Format] = [each.format for each in kernel.compile(target, types, **values).variant.operands]
    shapes, rng = [[sizes[axis] for axis in axes] for axes in signature.arrays.values()], np.random.default_rng(0)
    if any(np.prod(shape, dtype=float) > trial.MOST_ELEMENTS for shape in shapes):
        raise TileryError("tune makes arrays of up to 2^28 elements; use smaller sizes")
    arrays = [_moved(trial.random(rng, format, *shape), gpu) for format, shape in zip(formats, shapes, strict=True)]
    return kernel.tune(
        *arrays, seconds=seconds, **{name: values[name] for name in values if name not in signature.axes}
    )


def _print(found: Tuning, target: str, where: str) -> None:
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
    if found.winner:
        print(f"Stored {_spelled(found.winner)}. Later calls with these shapes, types and threads use it.")
    else:
        print("None is clearly faster than the default, which is stored as the winner.")


def _spelled(choice: Choice) -> str:
    return ",".join(f"{name}={value}" for name, value in choice.items()) or "default"
