"""LLVM for a GPU lane's place in the grid, and for what lanes do together."""

from tilery.codegen.platforms import PLATFORMS
from tilery.codegen.writer import Operand, Writer, int32
from tilery.ir import Op


def position(out: Writer, op: Op) -> Operand:
    platform = PLATFORMS[out.target.architecture]
    index = out.call("i32", platform.program if op.name == "program" else platform.lane)
    if op.name == "wave":
        index = out.binary("lshr", index, int32(out.target.wave.bit_length() - 1))
        if out.target.architecture == "amd":  # so that what follows from it stays in scalar registers
            index = out.call("i32", "llvm.amdgcn.readfirstlane.i32", index)
    return out.cast("zext", index, "i64")


def program_count(out: Writer, _: Op) -> Operand:
    return out.cast("zext", out.call("i32", "llvm.nvvm.read.ptx.sreg.nctaid.x"), "i64")


def barrier(out: Writer, op: Op) -> None:
    scope, memory = op.detail
    if out.target.architecture == "nvidia":
        name, argument = ("bar.warp.sync", -1) if scope == "wave" else ("barrier.cta.sync.aligned.all", 0)
        out.call("void", f"llvm.nvvm.{name}", int32(argument))
    elif out.target.architecture == "amd":
        # The instruction only waits. The fences make it order memory.
        fence = f'fence syncscope("{"wavefront" if scope == "wave" else scope}")'
        only = ', !mmra !{!"amdgpu-synchronize-as", !"local"}' if memory == "scratch" else ""
        out.do(f"{fence} release{only}")
        out.call("void", "llvm.amdgcn.wave.barrier" if scope == "wave" else "llvm.amdgcn.s.barrier")
        out.do(f"{fence} acquire{only}")


def keep_order(out: Writer, _: Op) -> None:
    if out.target.architecture == "amd":
        out.call("void", "llvm.amdgcn.sched.barrier", int32(0))


def exchange(out: Writer, op: Op) -> Operand:
    target, word = out.target, out[op.operands[0]]
    if target.is_cpu:
        return word
    lane = out.binary("and", out.cast("trunc", out[op.operands[1]], "i32"), int32(target.wave - 1))
    if target.architecture == "nvidia":
        return out.call("i32", "llvm.nvvm.shfl.sync.idx.i32", int32(-1), word, lane, int32(31))
    address = out.binary("shl", lane, int32(2))
    near = out.call("i32", "llvm.amdgcn.ds.bpermute", address, word)
    if target.wave == 32 or "rdna3" not in target.features:
        return near
    # On gfx11 that instruction stays within each half of a wave64, so the halves are also swapped.
    far = out.call("i32", "llvm.amdgcn.ds.bpermute", address, out.call("i32", "llvm.amdgcn.permlane64.i32", word))
    crosses = out.binary("and", out.binary("xor", lane, out.call("i32", PLATFORMS["amd"].lane)), int32(32))
    return out.select(out.compare("icmp ne", crosses, int32(0), 1), far, near)
