"""Cold compile times for GPUs, and static measures of AMD's code, beside Triton's and IREE's. No GPU is used.

    python benchmarks/gpu_compile.py [--peers PYTHON] [--repeats N] [TARGET[/FORMAT] ...]

PYTHON is an interpreter that has the packages triton and iree-base-compiler.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

from tilery.api.report import main_loop

CASES = ("gfx908", "gfx90a", "gfx942", "gfx950", "gfx950/mxfp4", "gfx1100", "gfx1201", "sm_80", "sm_90")


def compiled(python, tool, target, format, repeats):
    """The fastest of several runs, each in a new process."""
    command = [python, Path(__file__).with_name("gpu_peers.py"), tool, target, format]
    runs = [subprocess.run(command, capture_output=True, text=True, check=False) for _ in range(repeats)]
    if runs[0].returncode:
        print(f"{tool} failed for {target}: {runs[0].stderr.strip().splitlines()[-1][:200]}", file=sys.stderr)
        return None
    return min((json.loads(run.stdout) for run in runs), key=lambda each: each["compile"])


def others_per_megaflop(assembly):
    """The main loop's instructions other than matrix ones, for each million FLOP that one wave does there."""
    matrix = re.search(r"v_(?:mfma|wmma)\w*?_(\d+)x(\d+)x(\d+)\w*", assembly)
    loop = main_loop(re.sub(r"[ \t]*;.*", "", assembly), matrix[0])
    count = sum(line.startswith(matrix[0]) for line in loop)
    return (len(loop) - count) / (2e-6 * count * int(matrix[1]) * int(matrix[2]) * int(matrix[3]))


def static_measures(assembly):
    names = "vgpr_count", "private_segment_fixed_size"
    registers, scratch = (re.search(rf"\.{name}:\s+(\d+)", assembly)[1] for name in names)
    return f"{others_per_megaflop(assembly):>14.0f}{registers:>11}{scratch:>9}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--peers", default=sys.executable)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    print("case          tool    import s  compile s  speed-up  others/MFLOP  registers  scratch")
    for case in given.cases:
        target, _, format = case.partition("/")
        pythons = {"tilery": sys.executable, "triton": given.peers, "iree": given.peers}
        if is_nvidia := target.startswith("sm_"):
            del pythons["iree"]  # it stops at PTX
        results = {tool: compiled(each, tool, target, format or "f16", given.repeats) for tool, each in pythons.items()}
        results = {tool: each for tool, each in results.items() if each}
        fastest = min((each["compile"] for tool, each in results.items() if tool != "tilery"), default=None)
        for tool, each in results.items():
            ratio = f"{fastest / each['compile']:.1f}x" if fastest and tool == "tilery" else ""
            print(
                f"{case:<14}{tool:<8}{each['import']:>8.2f}{each['compile']:>11.2f}{ratio:>10}"
                + ("" if is_nvidia else static_measures(each["asm"])),
                flush=True,
            )


if __name__ == "__main__":
    main()
