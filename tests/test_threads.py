"""The thread pool, as a citizen of the process."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_product, random, run_python

import tilery
from tilery.runtime.host import usable_cpus

THREADED = """
        import os, time
        tilery.set_num_threads(3)
        ones = np.ones((256, 256), np.float32)
        right = lambda: bool((tilery.matmul(ones, ones) == 256).all())
        tasks = lambda: set(os.listdir("/proc/self/task"))
"""


def test_concurrent_callers():
    tilery.set_num_threads(3)

    def work(seed):
        a, b = random((90 + seed, 300), seed=seed), random((300, 200), seed=seed)
        return [tilery.matmul(a, b) for _ in range(30)], a, b

    with ThreadPoolExecutor(6) as callers:
        for results, a, b in callers.map(work, range(12)):
            assert_product(results[0], a, b)
            assert all(np.array_equal(each, results[0]) for each in results)


def test_the_result_does_not_depend_on_the_thread_count():
    a, b, results = random((300, 1500)), random((1500, 400)), set()
    for count in (1, 2, 7):
        tilery.set_num_threads(count)
        results.add(tilery.matmul(a, b).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("first", ["", "import torch; torch.set_num_threads(3); torch.ones(999, 999).exp()"])
def test_fork_after_threads_start(first):
    code = f"""{THREADED}
        {first}
        assert right()
        if (child := os.fork()) == 0:
            os._exit(0 if right() and len(tasks()) == 3 else 1)
        print(right(), os.waitpid(child, 0)[1])
    """
    assert run_python(code) == "True 0"


def test_workers_sleep_when_idle_with_their_whole_affinity():
    code = f"""{THREADED}
        before = tasks()
        for _ in range(3):
            assert right()
            workers = tasks() - before
            state = lambda task: open(f"/proc/self/task/{{task}}/stat").read().rpartition(")")[2].split()[0]
            settled = lambda task: state(task) == "S" and os.sched_getaffinity(int(task)) == os.sched_getaffinity(0)
            while not all(map(settled, workers)):
                time.sleep(0.01)
        print(len(workers))
    """
    assert run_python(code) == "2"


def test_pytorchs_threads_are_borrowed_but_not_woken():
    code = f"""{THREADED}
        before = tasks()
        import torch
        torch.set_num_threads(3)
        torch.ones(999, 999).exp()
        team = sorted(tasks() - before)

        def use_of_team():
            time.sleep(0.3)
            return [open(f"/proc/self/task/{{task}}/schedstat").read() for task in team]

        # The first call cannot yet tell whether they spin, and takes them. Later ones see that they sleep.
        first = use_of_team(), right(), use_of_team()
        print(first[1], first[0] != first[2], right(), use_of_team() == first[2])
    """
    assert run_python(code, OMP_WAIT_POLICY="passive", OPENBLAS_NUM_THREADS="1") == "True True True True"


def test_the_gil_is_released():
    code = """
        import sys, threading, time
        tilery.set_num_threads(1)
        a, out = np.ones((1500, 1500), np.float32), np.zeros((1500, 1500), np.float32)
        tilery.matmul(a, a, out=a.copy())
        threading.Thread(target=lambda: tilery.matmul(a, a, out=out)).start()
        while not out[0, 0]:
            pass
        print(out[-1, -1])  # still zero only if this thread ran in the middle of the product
    """
    assert run_python(code) == "0.0"


@pytest.mark.parametrize(
    "shapes",
    [((10**5, 1, 32, 10**6), (10**5, 1, 10**6, 32)), ((1000, 10**6), (10**6, 1000)), ((10**7, 10**6), (10**6, 3))],
    ids=["batches", "deep", "thin"],
)
def test_ctrl_c_stops_a_long_product(shapes):
    code = f"""
        import os, signal, threading
        a, b = (np.broadcast_to(np.float32(1), shape) for shape in {shapes})
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            tilery.matmul(a, b)
        except KeyboardInterrupt:
            print("stopped")
    """
    assert run_python(code) == "stopped"


def test_scratch_memory_does_not_grow_with_the_operands():
    code = """
        import resource
        tilery.set_num_threads(2)
        a, b = np.ones((40_000, 1200), np.float16, order="F"), np.ones((1200, 200), np.float16)
        out = np.ones((40_000, 200), np.float16)
        tilery.matmul(a[:300], b, out=out[:300])
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        before = peak()
        tilery.matmul(a, b, out=out)
        print(peak() - before)
    """
    assert int(run_python(code)) < 20 * 1024  # KiB; `a` alone is 94 MiB


def test_the_default_follows_affinity_and_the_environment():
    code = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(tilery.get_num_threads())"
    assert run_python(code, TILERY_NUM_THREADS="") == "1"
    assert run_python(code, TILERY_NUM_THREADS=" 5 ") == "5"


@pytest.mark.parametrize(
    ("group", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        (
            "3:cpu,cpuacct:/pod",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cpu_quota(group, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    for name, text in {
        "proc/self/cgroup": group,
        **{f"sys/fs/cgroup/{name}": text for name, text in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cpus(tmp_path) == expected
