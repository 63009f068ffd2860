"""Quantizing beside the gguf package, and each format beside Tilery's own dense product."""

import cases
import gguf
from timing import best_times

import tilery
from tilery.scaled_formats import SCALED


def quantizing(_):
    tilery.set_num_threads(1)
    w = cases.random("f32", 4096, 4096)
    for name, kind in (("mxfp4", "MXFP4"), ("int4", "Q4_0"), ("int8", "Q8_0")):
        ours, theirs = best_times(
            {
                "tilery": lambda name=name: tilery.quantize(w.T, name),
                "gguf": lambda kind=kind: gguf.quantize(w, gguf.GGMLQuantizationType[kind]),
            },
            rounds=2,
        ).values()
        print(f"{name:6}4096x4096 on one thread: {ours * 1e3:.0f} ms, gguf {theirs * 1e3:.0f} ms, {theirs / ours:.1f}x")


def formats(_):
    """Speed relative to dense weights of the activations' own type, at 4096 x 4096 on one thread."""
    tilery.set_num_threads(1)
    w, rows = cases.random("f32", 4096, 4096), (1, 2, 4, 8)
    weights = {name: tilery.quantize(w, name) for name, record in SCALED.items() if record.rule}
    for type in ("bf16", "f32"):
        print(f"{type + ' rows':12}", *(f"{m:6}" for m in rows))
        every, columns = {"dense": tilery.pack(cases.random(type, 4096, 4096)), **weights}, []
        for a in (cases.random(type, m, 4096) for m in rows):
            calls = {name: lambda a=a, b=b: tilery.matmul(a, b) for name, b in every.items()}
            columns.append(best_times(calls, seconds=0.02, drop_slow=False))
        for name in weights:
            print(f"{name:12}", *(f"{times['dense'] / times[name]:5.2f}x" for times in columns))
