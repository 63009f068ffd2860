"""A first kernel: c = a @ b, for any shape and strides, on any chip."""

import numpy as np

import tilery
from tilery import lang as tl


@tilery.kernel("m k, k n -> m n")
def matmul(a: tl.Tensor, b: tl.Tensor, c: tl.Tensor) -> None:
    engine = tilery.engine(a.format, b.format)  # this chip's best instruction for these types
    m, n = c.shape
    rows, columns = tl.grid((m, engine.rows), (n, engine.columns))  # one program for each tile of c
    total = engine.dot(a[rows, :], b[:, columns])
    tl.store(c[rows, columns], total.to(c.format))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(np.float16) for shape in ((50, 70), (70, 90)))
    expected = a.astype(float) @ b.astype(float)
    for chip in (None, "sapphirerapids", "gfx942", "gfx1100", "sm_90"):
        error = np.abs(matmul(a, b, emulate=chip) - expected).max() / np.abs(expected).max()
        print(f"{chip or 'this CPU':<16}error {error:.1e}")
