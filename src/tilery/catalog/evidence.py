"""How far each target's code has been run. docs/targets.md and `tilery targets` show this."""

from typing import NamedTuple

from tilery.catalog.targets import Target

HARDWARE, SIMULATOR, EMULATED = "run on hardware", "machine code run in a simulator", "emulated only"


class Evidence(NamedTuple):
    level: str
    detail: str = ""


_KNOWN = {
    "haswell": Evidence(HARDWARE, "on a Zen 3; never on an Intel CPU"),
    "znver3": Evidence(HARDWARE, "the only one that has been timed"),
    "alderlake": Evidence(SIMULATOR, "Bochs 3"),
    "skylake-avx512": Evidence(SIMULATOR, "Bochs"),
    "icelake-server": Evidence(SIMULATOR, "Bochs"),
    "znver5": Evidence(SIMULATOR, "Bochs 3, with vdpbf16ps in its long encoding"),
    "sapphirerapids": Evidence(SIMULATOR, "Bochs 3; AMX on negative bytes is only emulated"),
    "graniterapids": Evidence(EMULATED, "Bochs 3.0 lacks tdpfp16ps; the rest is as on sapphirerapids"),
    "cortex-a72": Evidence(SIMULATOR, "QEMU"),
    "neoverse-n1": Evidence(SIMULATOR, "QEMU"),
    "neoverse-v2": Evidence(SIMULATOR, "QEMU"),
    "gfx950": Evidence(EMULATED, "its float arithmetic is not bit-verified"),
}


def evidence(target: Target) -> Evidence:
    return _KNOWN.get(target.name, Evidence(EMULATED))
