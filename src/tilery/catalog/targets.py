"""The chips that Tilery compiles for."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from tilery.errors import TileryError, unknown

Architecture = Literal["x86", "arm", "amd", "nvidia"]
KIB = 1024

# What each CPU thread may use for staged blocks and partial sums. Untouched pages cost nothing.
CPU_SCRATCH = 8 * KIB * KIB
# Registers of sums that a CDNA lane keeps among its 256 VGPRs. If it has more, they all go to its 256 AGPRs.
MOST_VGPR_SUMS = 192


@dataclass(frozen=True, eq=False)
class Target:
    """A chip. Each exists once, so targets compare and hash by identity."""

    name: str
    architecture: Architecture
    processor: str  # LLVM's name: the chip on a GPU, the scheduling model on a CPU
    features: tuple[str, ...]  # what instructions ask for; on a CPU these are LLVM's feature names
    vector_bytes: int = 16
    registers: int = 255  # vector registers of one lane
    wave: int = 1
    scratch_bytes: int = CPU_SCRATCH  # a thread's scratch on a CPU, a workgroup's shared memory on a GPU
    l2_bytes: int = 0
    aliases: tuple[str, ...] = ()
    workgroup_threads: int = 1  # the most that one workgroup may have
    register_file_bytes: int = 0  # of one GPU compute unit, which its waves share

    @property
    def waves(self) -> tuple[int, ...]:
        """The wave sizes that the chip can run."""
        return (32, 64) if self.features[0].startswith("rdna") else (self.wave,)

    @property
    def tuple_alignment(self) -> int:
        """What the first of several registers in one AMD operand must be a multiple of."""
        return 2 if self.features[0] in ("cdna2", "cdna3", "cdna4") else 1

    @property
    def limits(self) -> dict[str, int | tuple[int, ...]]:
        return {
            "wave_sizes": self.waves,
            "registers": self.registers,
            "register_file_bytes": self.register_file_bytes or self.registers * self.vector_bytes,
            "shared_memory_bytes": 0 if self.is_cpu else self.scratch_bytes,
            "workgroup_threads": self.workgroup_threads,
        }

    @property
    def is_cpu(self) -> bool:
        return self.architecture in ("x86", "arm")


AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2")
AVX512 = (*AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
AVX512_VNNI = (*AVX512, "avx512vnni", "avx512vbmi")
AVX512_BF16 = (*AVX512_VNNI, "avx512bf16")
AMX = (*AVX512_BF16, "amx-tile", "amx-int8", "amx-bf16")


def cpu(name: str, processor: str, features: tuple[str, ...], l2_bytes: int, aliases: tuple[str, ...] = ()) -> Target:
    """A CPU, whose vector registers follow from its features."""
    if "neon" in features:
        return Target(name, "arm", processor, features, 16, 32, l2_bytes=l2_bytes, aliases=aliases)
    width, registers = (64, 32) if "avx512bw" in features else (32, 16)
    return Target(name, "x86", processor, features, width, registers, l2_bytes=l2_bytes, aliases=aliases)


def _cpu(name: str, features: tuple[str, ...], l2_kib: int, *aliases: str) -> Target:
    return cpu(name, name, features, l2_kib * KIB, aliases)


def _amd(name: str, family: str, wave: int, registers: int, lds_kib: int, *aliases: str) -> Target:
    file_kib = 384 if family.startswith("rdna") else 512
    return Target(name, "amd", name, (family,), 16, registers, wave, lds_kib * KIB, 0, aliases, 1024, file_kib * KIB)


def _nvidia(version: int, shared_kib: int, *aliases: str) -> Target:
    name = f"sm_{version}"
    features = tuple(f"sm_{older}" for older in (75, 80, 86, 89, 90, 100, 120) if older <= version)
    # Features with an `a` belong to one chip; its successors do not inherit them.
    own = (f"{name}a",) if version >= 90 else ()
    chip = Target(name, "nvidia", (*own, name)[0], features + own, 16, 255, 32, shared_kib * KIB, 0, own + aliases)
    return replace(chip, workgroup_threads=1024, register_file_bytes=256 * KIB)


TARGETS = {
    target.name: target
    for target in (
        _cpu("haswell", AVX2, 256, "broadwell", "skylake", "avx2"),
        _cpu("znver3", AVX2, 512, "znver2", "milan"),
        _cpu("alderlake", (*AVX2, "avxvnni"), 1280, "raptorlake"),
        _cpu("skylake-avx512", AVX512, 1024, "avx512"),
        _cpu("icelake-server", AVX512_VNNI, 1280, "icelake"),
        _cpu("znver5", AVX512_BF16, 1024, "znver4", "genoa", "turin"),
        _cpu("sapphirerapids", AMX, 2048, "emeraldrapids"),
        _cpu("graniterapids", (*AMX, "amx-fp16"), 2048),
        _cpu("cortex-a72", ("neon",), 512, "graviton1", "neon"),
        _cpu("neoverse-n1", ("neon", "lse", "dotprod"), 1024, "graviton2", "altra"),
        _cpu("neoverse-v2", ("neon", "lse", "dotprod", "i8mm", "bf16"), 1024, "neoverse-v1", "graviton4", "grace"),
        _amd("gfx908", "cdna1", 64, 512, 64, "mi100"),
        _amd("gfx90a", "cdna2", 64, 512, 64, "mi210", "mi250", "mi250x"),
        _amd("gfx942", "cdna3", 64, 512, 64, "mi300", "mi300a", "mi300x", "mi325x"),
        _amd("gfx950", "cdna4", 64, 512, 160, "mi350", "mi350x", "mi355x"),
        _amd("gfx1100", "rdna3", 32, 256, 64, "rx7900xtx", "w7900"),
        _amd("gfx1200", "rdna4", 32, 256, 64, "rx9060xt"),
        _amd("gfx1201", "rdna4", 32, 256, 64, "rx9070", "rx9070xt", "r9700"),
        _nvidia(75, 64, "t4"),
        _nvidia(80, 163, "a100"),
        _nvidia(86, 99, "a10", "rtx3090"),
        _nvidia(89, 99, "l4", "l40s", "rtx4090"),
        _nvidia(90, 227, "h100", "h200", "gh200"),
        _nvidia(100, 227, "b200", "gb200"),
        _nvidia(120, 99, "rtx5090"),
    )
}

# Siblings share their family's instructions, but a code object loads only on the chip it names.
_SIBLINGS = dict.fromkeys(("gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151"), "gfx1100") | {"sm_87": "sm_80"}
_SMALL_REGISTER_FILE = ("gfx1102", "gfx1103", "gfx1150")


def _sibling(name: str, like: Target) -> Target:
    file_bytes = 256 * KIB if name in _SMALL_REGISTER_FILE else like.register_file_bytes
    return replace(like, name=name, processor=name, aliases=(), register_file_bytes=file_bytes)


_SPELLINGS = {
    **{alias: target for target in TARGETS.values() for alias in target.aliases},
    **{name: _sibling(name, TARGETS[like]) for name, like in _SIBLINGS.items()},
    **TARGETS,
}


def named_target(name: str) -> Target:
    """The target for a chip or product name, with an optional `:wave32` or `:wave64`."""
    chip, _, wave = str(name).strip().lower().partition(":")
    target = _SPELLINGS.get(chip)
    if target is None:
        raise unknown("target", name, ["host", *TARGETS])
    if not wave or wave == f"wave{target.wave}":
        return target
    if wave != "wave64" or 64 not in target.waves:
        raise TileryError(f"{target.name} has no {wave!r} mode; only RDNA targets choose between wave32 and wave64")
    return _wave64(target)


@cache
def _wave64(target: Target) -> Target:
    return replace(target, name=f"{target.name}:wave64", wave=64)
