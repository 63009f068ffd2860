"""What a header must tell of a kernel, whether it is the matmul or a user's."""

from typing import NamedTuple

from tilery.api.compile import CompiledMatmul
from tilery.api.user import CompiledKernel
from tilery.ir.evaluation import count_programs
from tilery.kernels.problem import Matrix


class Interface(NamedTuple):
    summary: str
    meanings: dict[str, str]  # of the parameters
    written: tuple[str, ...]
    programs: int | None  # None if the arguments decide
    finishers: int = 0  # the programs of a second launch, if there is one
    workspace_bytes: int = 0


def describe(kernel: CompiledMatmul | CompiledKernel) -> Interface:
    return _of_matmul(kernel) if isinstance(kernel, CompiledMatmul) else _of_kernel(kernel)


def _of_matmul(kernel: CompiledMatmul) -> Interface:
    problem = kernel.problem
    m, n, k = problem[:3]
    summary = "a @ b + bias" if problem.bias else "a @ b"
    if activation := problem.activation:
        summary = f"{activation.name if activation.name.isidentifier() else 'activation'}({summary})"
    meanings = {"a": _matrix(problem.a, m, k), "b": _matrix(problem.b, k, n), "out": _matrix(problem.out, m, n)}
    meanings["bias"] = f"{problem.bias and problem.bias.format}[{n}]"
    meanings["workspace"] = f"{kernel.workspace_bytes} bytes, which need no initialising"
    meanings["finishing"] = "0 in the first launch, and 1 in the second"
    programs = int(kernel.schedule["programs"])
    return Interface(
        f"out = {summary}", meanings, ("out", "workspace"), programs, kernel.finishers, kernel.workspace_bytes
    )


def _matrix(matrix: Matrix, rows: int, columns: int) -> str:
    if matrix.coding or matrix.panels:
        format = matrix.coding.format if matrix.coding else matrix.format
        return f"{rows} x {columns} of {format}, as the bytes that tilery.export_operand gives for this chip"
    if matrix.row < matrix.column:
        return f"{matrix.format}[{columns}][{rows}], the transpose"
    return f"{matrix.format}[{rows}][{columns}]"


def _of_kernel(kernel: CompiledKernel) -> Interface:
    signature, variant = kernel.signature, kernel.variant
    fixed = dict(variant.fixed)
    meanings = {
        name: f"{operand.format}" + "".join(f"[{fixed.get(axis, axis)}]" for axis in axes)
        for (name, axes), operand in zip(signature.arrays.items(), variant.operands, strict=True)
    }
    settings = [f"{name}={value}" for name, value in fixed.items() if name in signature.scalars]
    settings += [f"{name}={value}" for name, kind, value in variant.constants if kind in (int, float, bool)]
    summary = f"The kernel {signature.name}" + (f", with {', '.join(settings)}" if settings else "")
    return Interface(summary, meanings, signature.outputs, count_programs(kernel.function, {}))
