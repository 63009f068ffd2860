"""Causal flash attention: softmax(q @ k.T / sqrt(D)) @ v, in memory that does not grow with the sequence.

Each program takes a block of queries, and passes over the blocks of keys up to its own. Everything is transposed,
with a query in each column, so that the softmax runs down columns: on a CPU, across whole registers.
"""

import math

import numpy as np

import tilery
from tilery import lang as tl


@tilery.kernel("b h n D, b h n D, b h n D -> b h n D", sizes={"D": 64})
def attention(q: tl.Tensor, k: tl.Tensor, v: tl.Tensor, out: tl.Tensor) -> None:
    engine = tilery.engine(q.format)
    block = 96 if tl.target().is_cpu else 32
    batches, heads, length, depth = q.shape
    batch, head, own = tl.grid(batches, heads, (length, block))
    padded, real = tl.round_up(depth, engine.rows), engine.sum_format

    queries, weights = tl.buffer(engine.b_format, depth, block), tl.buffer(engine.b_format, block, engine.columns)
    keys, values = tl.buffer(engine.a_format, block, depth), tl.buffer(engine.a_format, padded, block)
    scores, sums = tl.buffer(real, block, engine.columns), tl.buffer(real, padded, block)
    peaks, masses = tl.buffer(real, 1, block), tl.buffer(real, 1, block)  # the largest score; the sum of weights
    for buffer, first in ((queries, q[batch, head, own].T), (sums, 0), (peaks, -math.inf), (masses, 0)):
        tl.copy(buffer, first)

    def attend(first_key: tl.Index, js: tl.Span) -> None:
        """Add the staged block of keys to some columns of the sums."""
        first_query = own.start + js.start
        seen = tl.minimum(tl.round_up(first_query + js.size - first_key, engine.rows), block)
        earlier = engine.load(peaks[:, js])
        peak = tl.Variable(earlier)
        for i in tl.spans(seen, engine.rows):
            score = engine.dot(keys[i], queries[:, js]) * (math.log2(math.e) / math.sqrt(depth))
            visible = tl.indices(score, 0, first_key + i.start) <= tl.indices(score, 1, first_query)
            score = tl.where(visible, score, -math.inf)
            peak.value = tl.maximum(peak.value, tl.max(score, 0))
            tl.store(scores[i], score)

        fade = tl.exp2(earlier - peak.value)  # what came before was weighed against a lower peak
        mass = tl.Variable(engine.load(masses[:, js]) * fade)
        for i in tl.spans(seen, engine.rows):
            weight = tl.exp2(engine.load(scores[i]) - peak.value)
            mass.value += tl.sum(weight, 0)
            tl.store(weights[i], weight.to(weights.format))
        tl.barrier()

        tl.store(peaks[:, js], peak.value)
        tl.store(masses[:, js], mass.value)
        for i in tl.spans(padded, engine.rows):
            tl.store(sums[i, js], engine.dot(values[i], weights[:seen], engine.load(sums[i, js]) * fade))
        tl.barrier()

    for others in tl.spans(own.start + block, block):
        tl.copy(keys, k[batch, head, others])
        tl.copy(values, v[batch, head, others].T)
        tl.barrier()
        for js in tl.spans(block, engine.columns):
            attend(others.start, js)
    tl.apply(lambda total, mass: total / mass, out[batch, head, own].T, sums, masses)


def reference(q, k, v):
    q, k, v = (each.astype(float) for each in (q, k, v))
    scores = np.where(np.tri(q.shape[-2], dtype=bool), q @ k.mT / math.sqrt(q.shape[-1]), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


if __name__ == "__main__":
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 150, 64)).astype(np.float16)
    for chip in (None, "sapphirerapids", "gfx942", "gfx1100", "sm_90"):
        print(
            f"{chip or 'this CPU':<16}error {np.abs(attention(q, k, v, emulate=chip) - reference(q, k, v)).max():.1e}"
        )
