"""What differs between architectures, apart from their instructions."""

import re
from typing import NamedTuple

from tilery.catalog import Target
from tilery.ir import Function


class Platform(NamedTuple):
    triple: str
    convention: str = ""
    program: str = ""  # the intrinsics that give a GPU thread its place
    lane: str = ""


PLATFORMS = {
    "x86": Platform("x86_64-unknown-linux-gnu"),
    "arm": Platform("aarch64-unknown-linux-gnu"),
    "amd": Platform("amdgcn-amd-amdhsa", "amdgpu_kernel ", "llvm.amdgcn.workgroup.id.x", "llvm.amdgcn.workitem.id.x"),
    "nvidia": Platform(
        "nvptx64-nvidia-cuda", "ptx_kernel ", "llvm.nvvm.read.ptx.sreg.ctaid.x", "llvm.nvvm.read.ptx.sreg.tid.x"
    ),
}
_FIRST_PTX = {
    "sm_75": 65,
    "sm_80": 70,
    "sm_86": 71,
    "sm_87": 74,
    "sm_89": 78,
    "sm_90a": 80,
    "sm_100a": 86,
    "sm_120a": 87,
}


def processor_and_features(target: Target) -> tuple[str, str]:
    if target.is_cpu:
        # A CPU's name would switch on features that a virtual machine may hide, so it only guides tuning.
        baseline = "x86-64-v2" if target.architecture == "x86" else "generic"
        return baseline, ",".join(f"+{feature}" for feature in target.features)
    if target.architecture == "amd":
        return target.processor, f"+wavefrontsize{target.wave}"
    return target.processor, ""


def attributes(function: Function, ptx_version: int) -> str:
    target, threads = function.target, function.threads
    if target.is_cpu:
        bits = target.vector_bytes * 8
        return f'nounwind "tune-cpu"="{target.processor}" "prefer-vector-width"="{bits}"'
    if target.architecture == "amd":
        return f'nounwind convergent "amdgpu-flat-work-group-size"="{threads},{threads}"'
    # An old driver refuses newer PTX, so a kernel asks for no more than its target and its instructions need.
    version = max(ptx_version, _FIRST_PTX[target.processor])
    return f'nounwind convergent "nvvm.reqntid"="{threads}" "target-features"="+ptx{version}"'


def module_features(text: str, target: Target) -> str:
    """Features that a module asks for, but that LLVM heeds only if the whole machine has them."""
    asked = re.findall(r'"target-features"="(\+ptx\d+)"', text) if target.architecture == "nvidia" else []
    return max(asked, default="")


def module_flags(target: Target) -> list[str]:
    if target.architecture != "amd":
        return []
    # Version 5 loads on more ROCm releases than LLVM's default.
    return ["!llvm.module.flags = !{!0}", '!0 = !{i32 1, !"amdhsa_code_object_version", i32 500}']
