"""How much `tilery.tune` gains on the default schedules, for shapes of the benchmark in cpu.py. Nothing is kept.

python benchmarks/tuning.py [KIND:MxNxK ...]
"""

import contextlib
import io
import os
import sys
import tempfile

import cases

import tilery

SAMPLE = """
f32:1024x1024x1024 bf16:1024x1024x1024 int8:1024x1024x1024 f32:2048x2048x2048 f32:2x4096x4096 bf16:4x4096x4096
f16:8x4096x4096 int8:16x4096x4096 bf16:32x4096x4096 f32:1x768x768 bf16:1x4096x4096 f32:64x64x64 f32:127x255x511
bf16:197x3072x768 f32:4096x64x4096 f32:4096x1024x64 int8:67x1031x4099 f32:3001x17x1009 mxfp4:1x4096x4096
int4:4x4096x4096 fp8:8x4096x4096 mxfp4:32x4096x4096
"""


def main(products):
    for product in products:
        kind, shape = product.split(":")
        a, w = cases.operands(kind, *map(int, shape.split("x")))
        with contextlib.redirect_stderr(io.StringIO()):  # the progress bar
            found = tilery.tune(a, tilery.pack(w) if kind in cases.DENSE else tilery.quantize(w, kind))
        print(f"{product:<24}{found.gain:5.2f}x  {found.winner or ''}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILERY_CACHE_DIR"] = folder
        main(sys.argv[1:] or SAMPLE.split())
