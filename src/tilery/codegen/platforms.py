"""What differs between architectures, apart from their instructions."""

import re
from typing import NamedTuple

from tilery.catalog import Target
from tilery.ir import Function
from tilery.ir.nvidia_rules import TRADES, cluster_size, first_registers

SCRATCH = "scratch$memory"  # no kernel can have this name
_STATIC_SCRATCH = 48 * 1024  # an NVIDIA kernel may declare this much shared memory; more must come from its launch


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
# What a launch need not set up. LLVM's middle end would find these out, but it does not run.
_UNUSED_ON_AMD = (
    "implicitarg-ptr", "dispatch-ptr", "dispatch-id", "queue-ptr", "lds-kernel-id", "flat-scratch-init",
    "workgroup-id-y", "workgroup-id-z", "workitem-id-y", "workitem-id-z",
)  # fmt: skip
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


def launch_scratch(function: Function) -> int:
    """The bytes of dynamic shared memory that a launch must ask for."""
    is_dynamic = function.target.architecture == "nvidia" and function.scratch_bytes > _STATIC_SCRATCH
    return function.scratch_bytes if is_dynamic else 0


def scratch_memory(function: Function) -> str:
    if launch_scratch(function):
        return f"@{SCRATCH} = external addrspace(3) global [0 x i8], align 1024"
    return f"@{SCRATCH} = internal addrspace(3) global [{function.scratch_bytes} x i8] undef, align 1024"


def attributes(function: Function, ptx_version: int, uses_agprs: bool) -> str:
    target, threads = function.target, function.threads
    if target.is_cpu:
        bits = target.vector_bytes * 8
        return f'nounwind "tune-cpu"="{target.processor}" "prefer-vector-width"="{bits}"'
    if target.architecture == "amd":
        unused = " ".join(f'"amdgpu-no-{name}"' for name in _UNUSED_ON_AMD)
        agprs = "" if uses_agprs else ' "amdgpu-agpr-alloc"="0"'
        return f'nounwind convergent "amdgpu-flat-work-group-size"="{threads},{threads}" {unused}{agprs}'
    # An old driver refuses newer PTX, so a kernel asks for no more than its target and its instructions need.
    version = max(ptx_version, _FIRST_PTX[target.processor])
    bounds = f'"nvvm.reqntid"="{threads}" "nvvm.minctasm"="1"'  # or ptxas may spill, to fit more workgroups
    # Without a fixed count at entry, ptxas ignores setmaxnreg.
    is_fixed = any(op.name in (*TRADES, "limit_registers") for op in function.body.walk())
    registers = f' "nvvm.maxnreg"="{first_registers(function)}"' * is_fixed
    cluster = f' "nvvm.cluster_dim"="{size}"' if (size := cluster_size(function)) > 1 else ""
    return f'nounwind convergent {bounds}{registers}{cluster} "target-features"="+ptx{version}"'


def module_features(text: str, target: Target) -> str:
    """Features that a module asks for, but that LLVM heeds only if the whole machine has them."""
    asked = re.findall(r'"target-features"="(\+ptx\d+)"', text) if target.architecture == "nvidia" else []
    return max(asked, default="")


def module_flags(target: Target) -> list[str]:
    if target.architecture != "amd":
        return []
    # Version 5 loads on more ROCm releases than LLVM's default.
    return ["!llvm.module.flags = !{!0}", '!0 = !{i32 1, !"amdhsa_code_object_version", i32 500}']
