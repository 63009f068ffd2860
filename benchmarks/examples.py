"""The example kernels against PyTorch, and how long each takes to compile.

python benchmarks/examples.py [attention] [mlp] [compile] [f32] [bf16]
"""

import runpy
import subprocess
import sys
from pathlib import Path

from timing import best_times

EXAMPLES = Path(__file__).parents[1] / "examples"
HEADS, DEPTH = 8, 64
HIDDEN, INNER = 2048, 5632  # TinyLlama's MLP
# In a new process, so that nothing is warm but the imports.
COLD = """
import runpy, sys, time
kernel = runpy.run_path(sys.argv[1])[sys.argv[2]]
start = time.perf_counter()
kernel.compile(sys.argv[3], sys.argv[4]).binary
print(time.perf_counter() - start)
"""


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))[name]


def compare(label, ours, theirs):
    got, expected = ours().float(), theirs().float()
    assert (got - expected).abs().max() <= 0.03 * expected.abs().max()
    mine, other = best_times({"ours": ours, "theirs": theirs}, drop_slow=False).values()
    print(f"{label:<28}{mine * 1e3:9.2f} ms{other * 1e3:9.2f} ms{other / mine:7.2f}x")


def attention(torch, dtype):
    kernel, theirs = example("attention"), torch.nn.functional.scaled_dot_product_attention
    for length in (512, 1024, 2048, 4096):
        qkv = torch.randn(3, 1, HEADS, length, DEPTH).to(dtype).unbind()
        label = f"attention {str(dtype)[6:]} {length}"
        compare(label, lambda qkv=qkv: kernel(*qkv), lambda qkv=qkv: theirs(*qkv, is_causal=True))


def mlp(torch, dtype):
    kernel, f = example("gated_mlp"), torch.nn.functional
    gate, up = (torch.randn(2, INNER, HIDDEN) / HIDDEN**0.5).to(dtype)
    for rows in (1, 2, 4, 8, 16, 32):
        x = torch.randn(rows, HIDDEN).to(dtype)
        label = f"gated MLP {str(dtype)[6:]} {rows}"
        compare(label, lambda x=x: kernel(x, gate, up), lambda x=x: f.silu(f.linear(x, gate)) * f.linear(x, up))


def compile_times():
    cases = [("host", "f32"), ("host", "bf16"), ("gfx942", "f16"), ("gfx1100", "f16")]
    print(f"{'seconds to compile':<20}", *(f"{' '.join(case):>12}" for case in cases))
    for path in (EXAMPLES / f"{name}.py" for name in ("matmul", "gated_mlp", "attention", "convolution")):
        commands = ([sys.executable, "-c", COLD, path, path.stem, *case] for case in cases)
        print(f"{path.stem:<20}", *(f"{float(subprocess.check_output(command)):12.2f}" for command in commands))


def main(words):
    parts = [each for each in ("attention", "mlp", "compile") if each in words] or ["attention", "mlp", "compile"]
    if races := [race for race in (attention, mlp) if race.__name__ in parts]:
        import torch

        types = {"f32": torch.float32, "bf16": torch.bfloat16}
        print(f"{f'on {torch.get_num_threads()} threads':<28}{'Tilery':>12}{'PyTorch':>12}")
        for race in races:
            for name in [each for each in types if each in words] or types:
                race(torch, types[name])
    if "compile" in parts:
        compile_times()


if __name__ == "__main__":
    main(sys.argv[1:])
