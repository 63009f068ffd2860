"""`compile_matmul`, and what its machine code holds."""

import io

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile
from helpers import assert_product, random

import tilery
from tilery import codegen
from tilery.runtime.entry import door
from tilery.runtime.host import host_target


def undefined_symbols(binary):
    table = ELFFile(io.BytesIO(binary)).get_section_by_name(".symtab")
    return [symbol.name for symbol in table.iter_symbols() if symbol.name and symbol["st_shndx"] == "SHN_UNDEF"]


@pytest.mark.parametrize(
    ("target", "a", "b", "instruction"),
    [
        ("haswell", "f32", "f32", "vfmadd231ps"),
        ("haswell", "bf16", "bf16", "vfmadd231ps"),
        ("haswell", "u8", "i8", "vpmaddwd"),
        ("alderlake", "i8", "i8", "vpdpbusd"),
        ("skylake-avx512", "i8", "i8", "vpmaddwd"),
        ("icelake-server", "u8", "u8", "vpdpbusd"),
        ("icelake-server", "f64", "f64", "vfmadd231pd"),
        ("znver5", "bf16", "bf16", "vdpbf16ps"),
        ("znver5", "f16", "f16", "vfmadd231ps"),
        ("cortex-a72", "i8", "u8", "smlal"),
        ("neoverse-n1", "f32", "f32", "fmla"),
        ("neoverse-n1", "i8", "i8", "sdot"),
        ("neoverse-n1", "u8", "i8", "udot"),
        ("neoverse-v2", "i8", "u8", "usmmla"),
        ("neoverse-v2", "bf16", "bf16", "bfmmla"),
    ],
)
def test_each_cpu_gets_its_best_instruction_with_no_spill_and_no_library_call(target, a, b, instruction):
    kernel = tilery.compile_matmul(
        target, 97, 1001, 2049, a=a, b=b, out="f16", b_layout="packed", bias=True, activation="gelu"
    )
    assert kernel.report.instruction == instruction
    assert kernel.report.main_loop[instruction] >= 48
    assert kernel.report.spills == 0
    assert undefined_symbols(kernel.binary) == []


def test_the_report_tells_of_rounding_widening_and_flushing():
    def report(**options):
        return str(tilery.compile_matmul("znver5", 512, 512, 512, **options).report)

    assert "vdpbf16ps" not in report()
    assert "A is rounded from f32 to bf16" in report(precision="bf16")
    assert "flushes results below 2^-126" in report(a="bf16")
    assert "B is widened from bf16 to f32: exact" in report(a="bf16", instruction="vfmadd231ps")


@pytest.mark.parametrize(("m", "n", "k"), [(37, 70, 600), (1, 90, 33), (50, 2, 100)])
def test_the_object_of_a_fixed_shape_runs(m, n, k):
    kernel = tilery.compile_matmul("host", m, n, k, b_layout="nk", bias=True, activation="silu")
    a, b, bias, out = random((m, k)), random((n, k)), random((n,)), np.empty((m, n), np.float32)
    function = codegen.load(kernel.binary, "matmul", host_target())
    door(function, 0, kernel.report.schedule["programs"], range(4), [])(a, b, out, bias)
    assert_product(out, a, b.T, bias, "silu")


@pytest.mark.parametrize(("target", "machine"), [("gfx942", "EM_AMDGPU"), ("sm_80", "EM_CUDA")])
def test_gpu_binaries(target, machine):
    try:
        binary = tilery.compile_matmul(target, 64, 64, 64, a="f16").binary
    except tilery.TileryError as error:
        if "was not found" not in str(error):
            raise
        pytest.skip(str(error))
    assert ELFFile(io.BytesIO(binary))["e_machine"] == machine
