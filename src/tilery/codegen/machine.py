"""LLVM itself: text in, machine code out, and loading that code into this process."""

import os
import threading
from functools import cache
from typing import Any

import llvmlite

from tilery.catalog import Target
from tilery.codegen.platforms import PLATFORMS, module_features, processor_and_features

LLVM_VERSION = f"llvmlite {llvmlite.__version__}"  # each release pins one LLVM

# A fork must not catch another thread inside LLVM, whose locks the child could then never take.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


@cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    # Only AMD's back end reads this. It would split each sum that a loop carries, and then keep it in the wrong file.
    binding.set_option("tilery", "-amdgpu-codegenprepare-break-large-phis=false")
    return binding


def _new_machine(target: Target, asked: str = "") -> Any:
    processor, features = processor_and_features(target)
    backend = _llvm().Target.from_triple(PLATFORMS[target.architecture].triple)
    machine = backend.create_target_machine(processor, asked or features, opt=2, reloc="pic", codemodel="default")
    machine.set_asm_verbosity(True)  # the comments mark spills
    return machine


_machine = cache(_new_machine)


def _emit(text: str, target: Target, what: str) -> Any:
    # The module must go before its context does, even if it fails to verify.
    with _lock, _llvm().create_context() as context, _llvm().parse_assembly(text, context) as module:
        machine = _machine(target, module_features(text, target))
        module.data_layout = str(machine.target_data)
        module.verify()
        if target.architecture == "amd":
            # On gfx908 this pass aborts if it meets a copy of an AGPR that inline assembly wrote.
            _llvm().set_option("", f"-amdgpu-enable-pre-ra-optimizations={int('cdna1' not in target.features)}")
        return getattr(machine, f"emit_{what}")(module)


def to_object(text: str, target: Target) -> bytes:
    """A relocatable ELF object. The builder has done the middle end's work, so no passes run."""
    return bytes(_emit(text, target, "object"))


def to_assembly(text: str, target: Target) -> str:
    return str(_emit(text, target, "assembly"))


def load(code: bytes, name: str, target: Target) -> int:
    """Map an object for this CPU, and give the address of its function `name`."""
    with _lock:
        llvm = _llvm()
        empty = llvm.parse_assembly(f'target triple = "{PLATFORMS[target.architecture].triple}"')
        # One engine for each object, whose memory manager reserves all its sections together:
        # apart, they can land further from each other than a relocation reaches.
        engine = llvm.create_mcjit_compiler(empty, _new_machine(target), use_lmm=True)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        address = int(engine.get_function_address(name))
        engine.detach()  # never unmapped: a thread may still be in this code while the interpreter exits
        return address


def host_processor() -> tuple[str, set[str]]:
    """LLVM's name for this CPU, and the features that both it and the operating system support."""
    with _lock:
        llvm = _llvm()
        features = llvm.get_host_cpu_features() if llvm.get_process_triple().startswith("x86") else {}
        return llvm.get_host_cpu_name(), {name for name, present in features.items() if present}
