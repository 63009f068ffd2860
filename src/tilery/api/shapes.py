"""NumPy's rules for the shapes of a matmul, turned into one batched problem."""

from itertools import zip_longest

from tilery.api.packed import PackedForm
from tilery.api.quantized import CodedForm
from tilery.errors import TileryError
from tilery.kernels.problem import Matrix, Problem
from tilery.runtime.arrays import Array

Shape = tuple[int, ...]
Form = PackedForm | CodedForm


def result_shape(a: Shape, b: Shape) -> Shape:
    if not a or not b:
        raise TileryError(f"{'b' if a else 'a'} is a scalar, and matmul needs at least one dimension; scale with *")
    k = b[-2:][0]
    if a[-1] != k:
        raise TileryError(f"cannot multiply shapes {a} and {b}: a has {a[-1]} columns, but b has {k} rows")
    pairs = list(zip_longest(a[-3::-1], b[-3::-1], fillvalue=1))[::-1]
    if any(left != right and 1 not in (left, right) for left, right in pairs):
        raise TileryError(f"cannot multiply shapes {a} and {b}: batches {a[:-2]} and {b[:-2]} do not broadcast")
    return (*(right if left == 1 else left for left, right in pairs), *a[-2:-1], *b[1:][-1:])


def _broadcast(array: Array, shape: Shape) -> Shape:
    """Strides that present `array` as having `shape`."""
    own = (0 if size == 1 else stride for size, stride in zip(array.shape, array.strides, strict=True))
    return (0,) * (len(shape) - len(array.shape)) + tuple(own)


def to_problem(
    a: Array, b: Array, out: Array, bias: Array | None, forms: tuple[Form | None, Form | None] = (None, None)
) -> Problem:
    """`forms` say how a and b lie, if Tilery laid them out."""
    if bias and (
        len(bias.shape) > len(out.shape)
        or any(size not in (1, full) for size, full in zip(bias.shape[::-1], out.shape[::-1], strict=False))
    ):
        raise TileryError(f"a bias of shape {bias.shape} does not broadcast to the result's shape {out.shape}")
    has_rows, has_columns = len(a.shape) > 1, len(b.shape) > 1
    batch = out.shape[: len(out.shape) - has_rows - has_columns]
    m, n, k = a.shape[-2] if has_rows else 1, b.shape[-1] if has_columns else 1, a.shape[-1]

    def matrix(array: Array, rows: bool, columns: bool) -> Matrix:
        strides = list(_broadcast(array, batch + (0,) * (rows + columns)))
        column = strides.pop() if columns else 0
        row = strides.pop() if rows else 0
        return Matrix(array.format, row, column, tuple(strides))

    plain = matrix(a, has_rows, True), matrix(b, True, has_columns)
    left, right = (form.matrix(each) if form else each for form, each in zip(forms, plain, strict=True))
    return _fold_batches(
        Problem(
            m,
            n,
            k,
            left,
            right,
            matrix(out, has_rows, has_columns),
            bias and matrix(bias, has_rows, has_columns),
            batch=batch,
        )
    )


def _fold_batches(problem: Problem) -> Problem:
    """Batches that share B and follow each other evenly are only more rows."""
    while problem.batch:
        size, m = problem.batch[-1], problem.m
        tall = [each for each in (problem.a, problem.out, problem.bias) if each]
        if size > 1 and (
            problem.a.coding or problem.b.batch[-1] or (m > 1 and any(each.batch[-1] != m * each.row for each in tall))
        ):
            break
        a, out, *bias = (
            each._replace(row=each.row if m > 1 else each.batch[-1], batch=each.batch[:-1]) for each in tall
        )
        b = problem.b._replace(batch=problem.b.batch[:-1])
        problem = problem._replace(
            m=m * size, a=a, b=b, out=out, bias=bias[0] if bias else None, batch=problem.batch[:-1]
        )
    return problem
