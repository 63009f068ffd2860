"""A 2-D convolution as an implicit matrix product: pixels by channels, times channels by filters, for each tap.

No patch is ever copied out of the image. The padding costs no code either, because a tensor reads as zero
beyond its edges. So does K's tail, which lets 3 or 4 channels meet an instruction that takes 8 or 16.
"""

import numpy as np

import tilery
from tilery import lang as tl


@tilery.kernel("b h w c, r s c f -> b y x f")
def convolution(image: tl.Tensor, filters: tl.Tensor, out: tl.Tensor, padding: int = 0, *, stride: int = 1) -> None:
    engine = tilery.engine(image.format, filters.format)
    batches, height, width, count = out.shape
    batch, y, xs, fs = tl.grid(batches, height, (width, engine.rows), (count, engine.columns))
    total = tl.Variable(engine.full(xs.size, fs.size, 0))
    for r in tl.range(filters.shape[0]):
        for s in tl.range(filters.shape[1]):
            pixels = image[batch, y * stride + r - padding, xs * stride + s - padding]
            total.value = engine.dot(pixels, filters[r, s, :, fs], total.value)
    tl.store(out[batch, y, xs, fs], total.value.to(out.format))


def convolve(image, filters, padding=0, stride=1, emulate=None):
    """An NHWC image, and filters as (rows, columns, channels, count)."""
    sizes = [
        (size + 2 * padding - taps) // stride + 1 for size, taps in zip(image.shape[1:3], filters.shape, strict=False)
    ]
    out = np.empty((len(image), *sizes, filters.shape[3]), image.dtype)
    return convolution(image, filters, out, padding, stride=stride, emulate=emulate)


def reference(image, filters, padding=0, stride=1):
    padded = np.pad(image.astype(float), [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, filters.shape[:2], (1, 2))[:, ::stride, ::stride]
    return np.einsum("byxcrs,rscf->byxf", patches, filters.astype(float))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    image, filters = (rng.standard_normal(shape).astype(np.float16) for shape in ((1, 9, 40, 4), (3, 3, 4, 24)))
    for chip in (None, "sapphirerapids", "gfx942", "gfx1100", "sm_90"):
        error = np.abs(convolve(image, filters, 1, emulate=chip) - reference(image, filters, 1)).max()
        print(f"{chip or 'this CPU':<16}error {error:.1e}")
