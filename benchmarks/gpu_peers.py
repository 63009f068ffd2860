"""python gpu_peers.py triton|iree|tilery TARGET f16|mxfp4: one cold compile, printed as JSON.

The product is 4096^3 with a bias and GELU, to f16. An f16 B is K x N; MXFP4 has K contiguous in both
operands. Each compiler goes as far as a linked code object or a cubin.
This file imports only the one that it is
asked for, so the peers can live in an environment of their own.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZE = 4096

MLIR = """
#result = affine_map<(i, j) -> (i, j)>
func.func @product({operands}, %bias: tensor<4096xf16>) -> tensor<4096x4096xf16> {{
  {casts}
  %zero = arith.constant 0.0 : f32
  %half = arith.constant 0.5 : f32
  %root = arith.constant 0.7071067811865476 : f32
  %room = tensor.empty() : tensor<4096x4096xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%room : tensor<4096x4096xf32>) -> tensor<4096x4096xf32>
  %sums = {product} -> tensor<4096x4096xf32>
  %out = tensor.empty() : tensor<4096x4096xf16>
  %done = linalg.generic {{
      indexing_maps = [#result, affine_map<(i, j) -> (j)>, #result], iterator_types = ["parallel", "parallel"]}}
      ins(%sums, %bias : tensor<4096x4096xf32>, tensor<4096xf16>) outs(%out : tensor<4096x4096xf16>) {{
    ^body(%sum: f32, %narrow_bias: f16, %unused: f16):
      %wide_bias = arith.extf %narrow_bias : f16 to f32
      %x = arith.addf %sum, %wide_bias : f32
      %scaled = arith.mulf %x, %root : f32
      %erf = math.erf %scaled : f32
      %halved = arith.mulf %x, %half : f32
      %gelu = math.fma %halved, %erf, %halved : f32
      %narrow = arith.truncf %gelu : f32 to f16
      linalg.yield %narrow : f16
  }} -> tensor<4096x4096xf16>
  return %done : tensor<4096x4096xf16>
}}
"""
DENSE, CODES, SCALES = "tensor<4096x4096xf16>", "tensor<4096x128x32xf4E2M1FN>", "tensor<4096x128xf8E8M0FNU>"
# IREE's entry points take no narrow types.
BYTES = [(name, "tensor<4096x2048xi8>", CODES) for name in "ab"]
BYTES += [(f"{name}_scales", "tensor<4096x128xi8>", SCALES) for name in "ab"]
MLIR_PARTS = {
    "f16": {
        "operands": f"%a: {DENSE}, %b: {DENSE}",
        "casts": "",
        "product": f"linalg.matmul ins(%a, %b : {DENSE}, {DENSE}) outs(%zeros : tensor<4096x4096xf32>)",
    },
    "mxfp4": {
        "operands": ", ".join(f"%{name}_bytes: {stored}" for name, stored, _ in BYTES),
        "casts": "\n".join(f"%{x} = iree_tensor_ext.bitcast %{x}_bytes : {stored} -> {to}" for x, stored, to in BYTES),
        "product": f"""linalg.generic {{
      indexing_maps = [affine_map<(i, j, k, e) -> (i, k, e)>, affine_map<(i, j, k, e) -> (j, k, e)>,
        affine_map<(i, j, k, e) -> (i, k)>, affine_map<(i, j, k, e) -> (j, k)>, affine_map<(i, j, k, e) -> (i, j)>],
      iterator_types = ["parallel", "parallel", "reduction", "reduction"]}}
      ins(%a, %b, %a_scales, %b_scales : {CODES}, {CODES}, {SCALES}, {SCALES}) outs(%zeros : tensor<4096x4096xf32>) {{
    ^body(%x: f4E2M1FN, %y: f4E2M1FN, %x_scale: f8E8M0FNU, %y_scale: f8E8M0FNU, %total: f32):
      %left = arith.scaling_extf %x, %x_scale : f4E2M1FN, f8E8M0FNU to f32
      %right = arith.scaling_extf %y, %y_scale : f4E2M1FN, f8E8M0FNU to f32
      %term = arith.mulf %left, %right : f32
      %next = arith.addf %total, %term : f32
      linalg.yield %next : f32
  }}""",
    },
}


def with_iree(target, format, folder):
    from iree.compiler.tools.binaries import find_tool

    (source := folder / "product.mlir").write_text(MLIR.format(**MLIR_PARTS[format]))
    command = [find_tool("iree-compile"), source, "-o", folder / "product.vmfb", "--iree-opt-level=O3"]
    command += ["--iree-hal-target-device=hip", f"--iree-rocm-target={target}"]
    yield
    subprocess.run(command, check=True)
    yield
    subprocess.run([*command, f"--iree-hal-dump-executable-files-to={folder}"], check=True)
    yield max((each.read_text() for each in folder.glob("*.rocmasm")), key=len)


def with_triton(target, format, folder):
    global tl  # Triton finds names in a kernel's module
    os.environ["TRITON_CACHE_DIR"] = str(folder)
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget

    @triton.jit
    def product(a, b, a_scales, b_scales, bias, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr, MX: tl.constexpr):
        across: tl.constexpr = 4096 // COLUMNS
        down, right = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, 4096 // ROWS, across, 8)
        i, j = down * ROWS + tl.arange(0, ROWS)[:, None], right * COLUMNS + tl.arange(0, COLUMNS)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        if MX:
            octets, blocks = tl.arange(0, 128), tl.arange(0, 8)[None, :]
            for step in range(16):
                x = tl.load(a + step * 128 + (i * 2048 + octets[None, :]))
                y = tl.load(b + step * 128 + (j[None, :] * 2048 + octets[:, None]))
                x_scales = tl.load(a_scales + step * 8 + (i * 128 + blocks))
                y_scales = tl.load(b_scales + step * 8 + (j[:, None] * 128 + blocks))
                sums = tl.dot_scaled(x, x_scales, "e2m1", y, y_scales, "e2m1", sums)
        else:
            k = tl.arange(0, 64)
            left, top = a + i * 4096 + k[None, :], b + k[:, None] * 4096 + j[None, :]
            for _ in range(64):
                sums = tl.dot(tl.load(left), tl.load(top), sums)
                left, top = left + 64, top + 64 * 4096
        x = sums + tl.load(bias + j)[None, :]
        tl.store(out + i * 4096 + j[None, :], (x / 2 * (1 + tl.erf(x * 0.7071067811865476))).to(tl.float16))

    is_cdna, element = target.startswith("gfx9"), "*u8" if format == "mxfp4" else "*fp16"
    types = [element, element, "*u8", "*u8", "*fp16", "*fp16", *["constexpr"] * 3]
    is_nvidia = target.startswith("sm_")
    constants = {"ROWS": 256 if is_cdna else 128, "COLUMNS": 256 if is_nvidia else 128, "MX": format == "mxfp4"}
    # What Triton's launcher would find out about aligned tensors of this size.
    known = {(at,): [["tt.divisibility", 16], ["tt.pointer_range", 32]] for at in range(6)}
    source = triton.compiler.ASTSource(product, dict(zip(product.arg_names, types, strict=True)), constants, known)
    chip = GPUTarget("cuda", int(target[3:]), 32) if is_nvidia else GPUTarget("hip", target, 64 if is_cdna else 32)
    yield
    kernel = triton.compile(source, chip, {"num_warps": 8, "num_stages": 3 if is_nvidia else 2})
    yield
    yield kernel.asm["ptx" if is_nvidia else "amdgcn"]


def with_tilery(target, format, _):
    import llvmlite.binding  # noqa: F401 - Triton's import loads its LLVM too

    from tilery import compile_matmul

    yield
    kernel = compile_matmul(target, SIZE, SIZE, SIZE, a=format, b=format, out="f16", bias=True, activation="gelu")
    assert kernel.binary
    yield
    yield kernel.asm


def main(tool, target, format):
    with tempfile.TemporaryDirectory() as folder:
        steps, seconds = globals()[f"with_{tool}"](target, format, Path(folder)), {}
        for name in ("import", "compile"):
            start = time.perf_counter()
            next(steps)
            seconds[name] = time.perf_counter() - start
        print(json.dumps({**seconds, "asm": next(steps)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
