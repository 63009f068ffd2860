"""The gated half of a transformer's MLP, for a few rows: silu(x @ gate.T) * (x @ up.T), in one pass.

The weights are stored as torch.nn.Linear stores them, and each is read from memory once. Both sums stay in
scratch memory until they are multiplied together.
"""

import numpy as np

import tilery
from tilery import lang as tl


@tilery.kernel("M k, n k, n k -> M n", sizes={"M": 8}, choices={"tiles": (8, 16, 32, 64)})
def gated_mlp(x: tl.Tensor, gate: tl.Tensor, up: tl.Tensor, out: tl.Tensor, *, tiles: int = 32) -> None:
    m, n = out.shape
    engine = tilery.engine(x.format, gate.format, along_k=True, rows=m)
    height = tl.round_up(min(m, 32), engine.rows)
    # A CPU's program reads long runs of many rows of weights. A GPU has more programs, with less memory each.
    tiles, depth = (tiles, 4096 if height <= 4 else 1024) if tl.target().is_cpu else (1, 128)
    rows, columns = tl.grid((m, height), (n, tiles * engine.columns))

    staged = tl.buffer(engine.a_format, height, depth)
    gated, raised = (tl.buffer(engine.sum_format, height, columns.size) for _ in range(2))
    tl.copy(gated, 0)
    tl.copy(raised, 0)
    for k in tl.spans(x.shape[1], depth):
        tl.copy(staged[:, : k.length], x[rows, k])
        tl.barrier()
        for j in tl.spans(columns.length, engine.columns):
            for weights, sums in ((gate, gated), (up, raised)):
                for i in tl.spans(height, engine.rows):
                    tl.store(sums[i, j], engine.dot(staged[i], weights[columns, k][j].T, engine.load(sums[i, j])))
        tl.barrier()
    tl.apply(lambda g, u: g * tl.sigmoid(g) * u, out[rows, columns], gated, raised)


def reference(x, gate, up):
    x, gate, up = (each.astype(float) for each in (x, gate, up))
    opening = x @ gate.T
    return opening * (1 + np.tanh(opening / 2)) / 2 * (x @ up.T)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, gate, up = ((rng.standard_normal((rows, 200)) / 4).astype(np.float16) for rows in (5, 100, 100))
    for chip in (None, "sapphirerapids", "gfx942", "gfx1100", "sm_90"):
        error = np.abs(gated_mlp(x, gate, up, emulate=chip) - reference(x, gate, up)).max()
        print(f"{chip or 'this CPU':<16}error {error:.1e}")
