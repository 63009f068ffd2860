"""The kernel cache, and loading code."""

import ctypes
import mmap
import os
import resource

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


def test_a_link_or_a_pipe_is_no_entry(entry):
    elsewhere = entry.rename(entry.with_name("elsewhere"))
    before = elsewhere.read_bytes()
    for make in (lambda: entry.symlink_to(elsewhere), lambda: os.mkfifo(entry, 0o600)):
        make()
        assert cache.read("kernel") is None
        cache.write("kernel", b"new")
        assert (cache.read("kernel"), elsewhere.read_bytes()) == (b"new", before)
        entry.unlink()


def test_another_users_entries_are_ignored(entry, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    cache.write("other", b"more")
    assert cache.read("kernel") is cache.read("other") is None


def test_a_shared_folder_gets_a_private_one(entry):
    entry.parent.chmod(0o777)
    assert cache.read("kernel") is None
    cache.write("kernel", b"mine")
    own = entry.with_name(f"user-{os.geteuid()}")
    assert (cache.read("kernel"), own.stat().st_mode & 0o777) == (b"mine", 0o700)
    own.chmod(0o770)
    assert cache.read("kernel") is None
    own.chmod(0o700)
    own.symlink_to(own.rename(own.with_name("moved")))
    assert cache.read("kernel") is None


@pytest.mark.parametrize("umask", [0, 0o277, 0o777])
def test_rights_do_not_depend_on_the_umask(tmp_path, monkeypatch, umask):
    (tmp_path / "link").symlink_to(tmp_path)
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path / "link/new/cache"))
    before = os.umask(umask)
    try:
        cache.write("kernel", b"code")
    finally:
        os.umask(before)
    made = [tmp_path / "new", *(tmp_path / "new").rglob("*")]
    assert [each.stat().st_mode & 0o777 for each in made] == [0o700, 0o700, 0o600]
    assert cache.read("kernel") == b"code"


@pytest.mark.parametrize(("limit", "value"), [("MOST_ENTRIES", 10), ("MOST_BYTES", 1000)])
def test_the_cache_is_bounded_and_keeps_what_matters(entry, monkeypatch, limit, value):
    monkeypatch.setattr(cache, limit, value)
    cache.write("tuned", b"{}", "winner")
    (entry.parent / "notes.kernel").write_text("not ours")
    for index in range(30):
        for each in entry.parent.iterdir():
            os.utime(each, (0, each.stat().st_mtime - 1))
        assert cache.read("kernel") == b"code"
        cache.write(str(index), bytes(68))
    assert len(list(entry.parent.iterdir())) == 12
    assert cache.read("29") and cache.read("tuned", "winner")
    assert (entry.parent / "notes.kernel").exists()


def test_what_a_killed_writer_left_is_removed(entry):
    old, new = (entry.with_suffix(f".{digit * 16}.part") for digit in "ab")
    old.touch()
    new.touch()
    os.utime(old, (0, 0))
    cache.write("kernel", b"code")
    assert set(entry.parent.iterdir()) == {entry, new}


def test_a_full_disk_leaves_things_as_they_were(entry):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        cache.write("kernel", bytes(1000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert (list(entry.parent.iterdir()), cache.read("kernel")) == ([entry], b"code")


@pytest.mark.parametrize("chosen", ["", "~/cache", "/dev/null", "/dev/null/cache", "/proc/none", "x" * 5000], ids=len)
def test_no_home_and_no_usable_folder(tmp_path, monkeypatch, chosen):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILERY_CACHE_DIR", chosen)
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    cache.write("kernel", b"code")
    assert cache.read("kernel") is None
    assert not any(tmp_path.iterdir())


def test_new_sizes_reuse_kernels():
    tilery.set_num_threads(1)
    tilery.matmul(random((200, 200)), random((200, 200)))
    loaded = len(jit._addresses)
    for m, n, k in np.random.default_rng(0).integers(129, 700, (20, 3)):
        tilery.matmul(random((m, k)), random((k, n)))
    assert len(jit._addresses) == loaded


def test_thin_products_share_a_few_kernels(plans):
    a = np.ones((300, 300), np.float32)
    for size in range(1, 300):
        tilery.matmul(a[:size], a)
    assert len({plan.recipe for plan in plans}) <= 12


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
