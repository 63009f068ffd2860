"""The kernel cache, and loading code."""

import ctypes
import mmap

import numpy as np
import pytest
from helpers import output_of, random, run_python, start_python

import tilery
from tilery import codegen
from tilery import lang as tl
from tilery.runtime import cache, jit
from tilery.runtime.host import real_host

PRODUCT = "a = np.ones((30, 30), np.float32); print(tilery.matmul(a, a).sum())"
NO_COMPILER = "import tilery.codegen; tilery.codegen.to_object = None; "


def test_eight_processes_fill_one_cache_which_is_then_damaged(tmp_path):
    place = {"TILERY_CACHE_DIR": str(tmp_path / "cache")}
    assert [output_of(each) for each in [start_python(PRODUCT, **place) for _ in range(8)]] == ["27000.0"] * 8
    assert run_python(NO_COMPILER + PRODUCT, **place) == "27000.0"
    assert (tmp_path / "cache").stat().st_mode & 0o077 == 0
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:-100])
    assert run_python(PRODUCT, **place) == "27000.0"
    assert run_python(NO_COMPILER + PRODUCT, **place) == "27000.0"


@pytest.fixture
def entry(tmp_path, monkeypatch):
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path))
    cache.write("kernel", b"code")
    assert cache.read("kernel") == b"code"
    return next(tmp_path.iterdir())


def test_a_changed_entry_is_ignored(entry):
    entry.write_bytes(entry.read_bytes().replace(b"code", b"coda"))
    assert cache.read("kernel") is None


def test_an_entry_that_others_could_write_is_ignored(entry):
    entry.chmod(0o666)
    assert cache.read("kernel") is None


def test_an_entry_under_another_name_is_ignored(entry):
    cache.write("other", b"more")
    entry.replace(next(each for each in entry.parent.iterdir() if each != entry))
    assert cache.read("other") is None


@pytest.mark.parametrize(("name", "value"), [("LLVM_VERSION", "other"), ("_source_digest", lambda: "other")])
def test_the_key_covers_llvm_and_the_source(entry, monkeypatch, name, value):
    monkeypatch.setattr(cache, name, value)
    assert cache.read("kernel") is None


def test_the_cache_is_bounded(entry, monkeypatch):
    monkeypatch.setattr(cache, "MOST_ENTRIES", 10)
    (entry.parent / "notes.kernel").write_text("not ours")
    for index in range(30):
        cache.write(str(index), b"code")
    assert len(list(entry.parent.iterdir())) <= 11
    assert (entry.parent / "notes.kernel").exists()


def test_a_home_that_cannot_be_written():
    assert run_python(PRODUCT, TILERY_CACHE_DIR="", HOME="/proc/none", XDG_CACHE_HOME="") == "27000.0"


def test_new_sizes_reuse_kernels():
    tilery.set_num_threads(1)
    tilery.matmul(random((40, 40)), random((40, 40)))
    loaded = len(jit._addresses)
    for m, n, k in np.random.default_rng(0).integers(13, 700, (20, 3)):
        tilery.matmul(random((m, k)), random((k, n)))
    assert len(jit._addresses) == loaded


def test_constant_tables_stay_in_reach_however_far_apart_kernels_land():
    def scale(x):
        view, layout = tl.View(x, tl.f32, (4,), (4,)), tl.Layout.vectors((4,), 4)
        tl.store(view, tl.load(view, layout) * 1.0009765625 + 0.3)

    target = real_host()
    code = codegen.to_object(codegen.to_llvm(tl.trace(scale, target, {"x": tl.pointer}, "f", is_kernel=False)), target)
    gaps = []
    for _ in range(200):
        gaps.append(mmap.mmap(-1, 8 << 30, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, prot=0))
        x = np.full(4, 1024, np.float32)
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(codegen.load(code, "f", target))(x.ctypes.data)
        assert (x == np.float32(1025.3)).all()
