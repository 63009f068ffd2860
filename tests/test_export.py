"""`tilery compile --emit c`: headers and objects, linked with cc and run with no Python in the process."""

import io
import re
import shutil
import subprocess

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile
from helpers import EXAMPLES, assert_product, bfloat16, example, random
from ml_dtypes import float8_e4m3fn

import tilery
from tilery import emulator
from tilery.catalog import named_target
from tilery.runtime.host import can_run, real_host

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")

MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include "{name}.h"
#include "{name}.h"

static void *take(size_t size) {{
    void *memory = malloc(size + 1);
    return fread(memory, 1, size, stdin) == size ? memory : NULL;
}}

int main(void) {{
    (void)take;
    {body}
}}
"""


def run_c(folder, name, body, given=b"", compiler=("cc", "-std=c99")):
    (folder / "main.c").write_text(MAIN.format(name=name, body=body))
    options = "-Wall", "-Wextra", "-pedantic", "-Werror", "-Wl,--fatal-warnings"
    subprocess.run([*compiler, *options, "main.c", "-x", "none", f"{name}.o", "-o", "main"], cwd=folder, check=True)
    return subprocess.run([folder / "main"], input=given, capture_output=True, env={}, check=False)


def call(folder, name, statement, inputs, out, **options):
    """Run a C statement on p0, p1... and out, which are pointers. It sets `status`."""
    inputs = [each if isinstance(each, bytes) else each.tobytes() for each in inputs]
    reads = "".join(f"void *p{at} = take({len(each)}); " for at, each in enumerate(inputs))
    body = f"{reads}void *out = malloc({out.nbytes}); int status = 0; {statement};"
    done = run_c(
        folder, name, f"{body} fwrite(out, 1, {out.nbytes}, stdout); return status;", b"".join(inputs), **options
    )
    return done.returncode, np.frombuffer(done.stdout, out.dtype).reshape(out.shape)


def symbols(path, defined):
    table = ELFFile(io.BytesIO(path.read_bytes())).get_section_by_name(".symtab")
    chosen = (each for each in table.iter_symbols() if each["st_info"]["bind"] == "STB_GLOBAL")
    return {each.name for each in chosen if (each["st_shndx"] != "SHN_UNDEF") == defined}


def macros(path):
    return dict(re.findall(r"#define \w+?_([A-Z0-9_]+) (.+)", path.read_text()))


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"), [(67, 131, 530, np.float32), (40, 1, 33, bfloat16), (3, 50, 9, np.int8)]
)
def test_a_plain_matmul(shell, tmp_path, m, n, k, dtype):
    folder, type = tmp_path / "new folder", {np.float32: "f32", bfloat16: "bf16", np.int8: "i8"}[dtype]
    assert shell(f"compile -m {m} -n {n} -k {k} --a {type} --emit c --name gemm -o '{folder}'")[0] == 0
    a, b = random((m, k), dtype), random((k, n), dtype)
    typed = "int (*f)(const void *, const void *, void *) = gemm; status = f(p0, p1, out)"
    status, got = call(folder, "gemm", typed, [a, b], np.empty((m, n), np.int32 if type == "i8" else dtype))
    assert status == 0
    assert_product(got, a, b)
    assert symbols(folder / "gemm.o", defined=True) == {"gemm", "gemm_part", "gemm_programs"}
    assert symbols(folder / "gemm.o", defined=False) <= {"aligned_alloc", "free", "syscall"}


def test_quantized_weights_with_a_bias_and_an_activation(tmp_path):
    kernel = tilery.compile_matmul("host", 3, 40, 64, a="f32", b="mxfp4", bias=True, activation="gelu")
    tilery.export(kernel, "layer", tmp_path)
    a, w, bias = random((3, 64)), tilery.quantize(random((64, 40)), "mxfp4"), random((40,))
    inputs = a, tilery.export_operand(w, "host"), bias
    _, got = call(tmp_path, "layer", "status = layer(p0, p1, out, p2)", inputs, np.empty((3, 40), np.float32))
    assert_product(got, a, w.dequantize(), bias, "gelu")


@pytest.mark.parametrize("compiler", [("cc", "-std=c11"), ("c++", "-std=c++17", "-x", "c++")])
def test_a_users_kernel_with_run_time_sizes_and_the_callers_own_loop(shell, tmp_path, compiler):
    if not shutil.which(compiler[0]):
        pytest.skip(f"there is no {compiler[0]}")
    assert shell(f"compile {EXAMPLES}/attention.py:attention --set D=8 --emit c --name attend -o {tmp_path}")[0] == 0
    q, k, v = (random((2, 3, 100, 8), seed=seed) for seed in range(3))
    backwards = """void *scratch = aligned_alloc(128, ATTEND_SCRATCH_BYTES);
        for (int64_t at = attend_programs(2, 3, 100); at > 0; at--) {
            status |= attend_part(p0, p1, p2, out, 2, 3, 100, scratch, at - 1, at);
        }"""
    statement = backwards if compiler[0] == "cc" else "status = attend(p0, p1, p2, out, 2, 3, 100)"
    status, got = call(tmp_path, "attend", statement, (q, k, v), q, compiler=compiler)
    assert status == 0
    np.testing.assert_allclose(got, example("attention").reference(q, k, v), atol=1e-5)


def test_weights_that_only_the_careful_decoder_reads_are_refused():
    w = random((8, 40), float8_e4m3fn)
    assert tilery.export_operand(tilery.pack(w), "haswell")
    w[3, 5] = np.nan
    with pytest.raises(tilery.TileryError, match="holds a NaN"):
        tilery.export_operand(tilery.pack(w), "haswell")


THREADS = r"""
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include "dense.h"
#include "coded.h"

/* Memory full of NaNs, which ends at an unmapped page. */
static void *edge(size_t size) {
    size_t page = (size_t)getpagesize(), whole = (size / page + 1) * page;
    char *start = (char *)mmap(NULL, whole + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start, whole, PROT_READ | PROT_WRITE);
    return (char *)memset(start, 255, whole) + whole - size;
}

static void *a, *b, *w;

static void *work(void *out) {
    void *between = edge(7 * 33 * 4), *scratch = edge(CODED_SCRATCH_BYTES);
    return dense(a, b, between) || coded_part(between, w, out, scratch, 0, coded_programs()) ? NULL : out;
}

int main(void) {
    void **inputs[] = {&a, &b, &w}, *out;
    size_t sizes[] = {7 * 97 * 4, 97 * 33 * 2, W_BYTES};
    pthread_t threads[3];
    pthread_attr_t small;
    pthread_attr_init(&small);
    if (pthread_attr_setstacksize(&small, (size_t)sysconf(_SC_THREAD_STACK_MIN))) return 1;
    for (int at = 0; at < 3; at++) if (!fread(*inputs[at] = edge(sizes[at]), sizes[at], 1, stdin)) return 1;
    for (int at = 0; at < 3; at++) if (pthread_create(threads + at, &small, work, edge(7 * 17 * 4))) return 1;
    for (int at = 0; at < 3; at++) if (pthread_join(threads[at], &out) || !fwrite(out, 7 * 17, 4, stdout)) return 1;
}
"""


def test_two_objects_on_small_threads_with_operands_at_the_end_of_memory(tmp_path):
    tilery.export(tilery.compile_matmul("host", 7, 33, 97, a="f32", b="bf16"), "dense", tmp_path)
    tilery.export(tilery.compile_matmul("host", 7, 17, 33, a="f32", b="int4"), "coded", tmp_path)
    rng = np.random.default_rng(0)  # small integers make the first product exact
    a, b = rng.integers(-3, 4, (7, 97)).astype(np.float32), rng.integers(-3, 4, (97, 33)).astype(bfloat16)
    w = tilery.quantize(random((33, 17)), "int4")
    stored = tilery.export_operand(w, "host")
    (tmp_path / "main.c").write_text(THREADS)
    command = f"cc -Wall -Wextra -Werror -fPIE -pie -pthread -DW_BYTES={len(stored)} main.c dense.o coded.o"
    subprocess.run(command.split(), cwd=tmp_path, check=True)
    results = subprocess.check_output([tmp_path / "a.out"], input=a.tobytes() + b.tobytes() + stored)
    for got in np.frombuffer(results, np.float32).reshape(3, 7, 17):
        assert_product(got, a @ b.astype(np.float32), w.dequantize())


def test_an_amx_object_asks_for_its_own_permission(tmp_path):
    tilery.export(tilery.compile_matmul("sapphirerapids", 64, 64, 64, a="bf16", out="f32"), "tiles", tmp_path)
    assert "syscall" in symbols(tmp_path / "tiles.o", defined=False)
    if real_host().architecture != "x86":
        pytest.skip("this is not an x86 CPU")
    ones, has_amx = np.ones((64, 64), bfloat16), can_run(named_target("sapphirerapids"))
    status, got = call(tmp_path, "tiles", "status = tiles(p0, p1, out)", (ones, ones), np.empty((64, 64), np.float32))
    assert (status, (got == 64).all()) == ((0, True) if has_amx else (2, False))


def test_an_object_for_another_architecture(tmp_path):
    for target, machine in (("neoverse-v2", "EM_AARCH64"), ("znver5", "EM_X86_64")):
        _, path = tilery.export(example("convolution").convolution.compile(target, "f16"), "conv", tmp_path)
        assert ELFFile(io.BytesIO(path.read_bytes()))["e_machine"] == machine
        assert symbols(path, defined=False) == {"aligned_alloc", "free"}


def _binary_of(kernel):
    try:
        return kernel.binary
    except tilery.TileryError as error:
        if "was not found" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.mark.parametrize("target", ["gfx942", "sm_80"])
def test_a_gpus_header_says_how_to_launch_it(tmp_path, target):
    kernel = tilery.compile_matmul(target, 8, 100, 512, a="f16", out="f32", schedule={"split_k": 2, "waves_k": 1})
    binary = _binary_of(kernel)
    said = macros(tilery.export(kernel, "gemm", tmp_path)[0])
    done = run_c(
        tmp_path, "gemm", "fwrite(gemm_binary, 1, GEMM_BINARY_BYTES, stdout); return gemm_programs() != GEMM_GRID;"
    )
    assert (done.returncode, done.stdout) == (0, binary)
    assert ELFFile(io.BytesIO(binary)).get_section_by_name(".symtab").get_symbol_by_name(said["ENTRY"].strip('"'))
    assert (int(said["BLOCK"]), int(said["SHARED_BYTES"])) == (kernel.function.threads, kernel.report.shared_memory)
    # Do as it says, in the emulator.
    a, b, c = random((8, 512), np.float16), random((512, 100), np.float16), np.zeros((8, 100), np.float32)
    workspace = emulator.Buffer(np.zeros(int(said["WORKSPACE_BYTES"]), np.uint8), "workspace", aligned=True)
    buffers = [*(emulator.Buffer(each, aligned=True) for each in (a, b, c)), workspace]
    for finishing, grid in enumerate((said["GRID"], said["FINISHING_GRID"])):
        emulator.run(kernel.function, [*buffers, finishing], int(grid))
    assert_product(c, a, b)


def test_a_gpus_grid_follows_run_time_sizes(tmp_path):
    kernel = example("matmul").matmul.compile("gfx1100")
    _binary_of(kernel)
    text = tilery.export(kernel, "product", tmp_path)[0].read_text()
    assert "(const void *a, const void *b, void *c, int64_t m, int64_t k, int64_t n)" in text
    assert run_c(tmp_path, "product", "return (int)product_programs(65, 7, 100);").returncode == 3 * 4


AWKWARD = '''
import tilery
from tilery import lang as tl

@tilery.kernel("int größe -> int größe")
def überall(new, scratch, float=1.0, *, label="*/ #error"):
    """*/ #error"""
    tl.apply(lambda tile: tile * float, scratch, new)
'''


def test_a_file_as_windows_saves_it_with_names_that_c_lacks(shell, tmp_path):
    (tmp_path / "my kernel.py").write_bytes(AWKWARD.replace("\n", "\r\n").encode("utf-8-sig"))
    assert shell(f"compile '{tmp_path}/my kernel.py' --emit c --name kernel -o {tmp_path}")[0] == 0
    x = random((3, 5))
    _, got = call(tmp_path, "kernel", "status = kernel(p0, out, 3, 5, 2.5f)", [x], x)
    np.testing.assert_array_equal(got, x * 2.5)


@pytest.mark.parametrize(
    "name", ["", "9lives", "a-b", "../up", "é", "int", "class", "free", "exp", "main", "_X", "x\n", "x" * 300]
)
def test_a_name_that_c_cannot_have_is_refused(shell, tmp_path, name):
    code, _, errors = shell(f"compile -m 1 -n 1 -k 1 --emit c --name '{name}' -o {tmp_path}/out")
    assert code == 2
    assert re.search("no C identifier|reserved in C|in the C library", errors)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (None, "", "cannot read"),
        ("def f(:", "", "SyntaxError"),
        ("x = 1\n1 / 0", "", "k.py:2: 1 / 0"),
        ("raise SystemExit(0)", "", "does not run"),
        ("\0", "", "does not run"),
        ("x = 1", "", "defines no kernel"),
        (AWKWARD, ":uberall", "Did you mean 'überall'"),
        (AWKWARD, " --set nothing=1", "unknown size or parameter"),
        (AWKWARD, " --set int", "each field once"),
        (AWKWARD, " --set target=1", "unknown size or parameter"),
        (AWKWARD, " --bias", "the matmul's"),
        (AWKWARD, " --a f16", "k.py:8: tl.apply"),
        (AWKWARD, " --emit c", "go together"),
        (AWKWARD, " --emit c --name k -o {}/k.py", "cannot write"),
        (AWKWARD, ":überall -o {}/k.py", "is the input"),
    ],
)
def test_bad_files_and_options_are_refused(shell, tmp_path, source, options, message):
    if source is not None:
        (tmp_path / "k.py").write_text(source, "utf-8")
    code, _, errors = shell(f"compile {tmp_path}/k.py{options.format(tmp_path)}")
    assert code == 2
    assert message in errors


def test_hoppers_header_describes_its_tensor_maps(tmp_path):
    kernel = tilery.compile_matmul("sm_90", 256, 256, 192, a="bf16", b_layout="nk")
    _binary_of(kernel)
    header = tilery.export(kernel, "gemm", tmp_path)[0]
    said = macros(header)
    assert "void *out, CUtensorMap map0, CUtensorMap map1, CUtensorMap map2)" in header.read_text()
    assert (said["MAP0_SHAPE"][:9], said["MAP0_STRIDES"][:4], said["MAP0_SWIZZLE"]) == ("{192, 256", "{384", "3")
    assert said["DYNAMIC_SHARED_BYTES"] == said["SHARED_BYTES"]
    assert run_c(tmp_path, "gemm", "uint64_t shape[] = GEMM_MAP1_SHAPE; return (int)shape[0];").returncode == 192
