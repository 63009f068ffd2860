"""`tilery tune`. A stand-in for the clock decides who wins, so nothing here depends on the machine's speed."""

import json

import numpy as np
import pytest
from helpers import EXAMPLES, assert_product, random, run_python

import tilery
from tilery import lang as tl
from tilery.api import amx, call
from tilery.api.tuning import matmul, search, winners
from tilery.runtime import cache

SPY = """
from tilery.api import amx
plan = amx.plan_to_run
amx.plan_to_run = lambda *given: print(given[-1] and given[-1].block_k) or plan(*given)
"""


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(winners, "_unstored", {})
    yield
    call.prepare.cache_clear()


@pytest.fixture
def shallow_wins(monkeypatch):
    """Time falls with the depth of a block, and only blocks are searched."""
    fields = matmul._cpu_fields
    monkeypatch.setattr(matmul, "_cpu_fields", lambda plan: {"block_k": fields(plan)["block_k"]})
    monkeypatch.setattr(search, "_turn", lambda run: run.keywords["schedule"].block_k or 1e6)


def test_a_winner_is_found_by_later_calls_and_processes(shell, shallow_wins):
    code, out, errors = shell("tune -m 40 -n 50 -k 256 --json")
    found = json.loads(out)
    assert (code, found["ranked_by"], found["winner"]) == (0, "hardware", {"block_k": 64})
    assert "100%" in errors
    code = """
for m, schedule in ((40, None), (40, None), (41, None), (40, {"block_k": 32})):
    assert (tilery.matmul(np.ones((m, 256), "f"), np.ones((256, 50), "f"), schedule=schedule) == 256).all()
"""
    # The second call is warm, and makes no plan.
    assert run_python(SPY + code).split() == ["64", "None", "32"]


def test_this_process_uses_the_winner_until_the_default_wins_again(monkeypatch, shallow_wins):
    a, b, seen, plan = random((40, 256)), random((256, 50)), [], amx.plan_to_run
    monkeypatch.setattr(amx, "plan_to_run", lambda *given: seen.append(given[-1]) or plan(*given))
    tilery.matmul(a, b)
    tilery.tune(a, b)
    assert_product(tilery.matmul(a, b), a, b)
    assert seen[-1] == tilery.Schedule(block_k=64)
    monkeypatch.setattr(search, "_turn", lambda run: 0.99 if run.keywords["schedule"].block_k else 1)
    assert tilery.tune(a, b).winner == {}
    tilery.matmul(a, b)
    assert seen[-1] is None


def test_the_command_says_when_nothing_was_stored(shell, monkeypatch, shallow_wins):
    monkeypatch.setenv("TILERY_CACHE_DIR", "/dev/null")
    code, out, errors = shell("tune -m 40 -n 50 -k 256")
    assert code == 0
    assert "The winner is block_k=64. Nothing was stored." in out
    assert "TILERY_CACHE_DIR" in errors


def test_a_wrong_candidate_never_wins(shell, monkeypatch, shallow_wins):
    right = matmul.matmul
    monkeypatch.setattr(
        matmul, "matmul", lambda *given, **named: right(*given, **named) + (named["schedule"].block_k == 64)
    )
    code, out, _ = shell("tune -m 40 -n 50 -k 256")
    assert code == 1
    assert "FAILED" in next(line for line in out.splitlines() if line.startswith("block_k=64 "))
    assert "Stored block_k=128" in out


@pytest.mark.parametrize("stored", [b"\x80\x04junk", b"[1]", b'{"rows": -1}', b'{"colour": 1}'])
def test_a_winner_that_makes_no_sense_is_ignored(stored):
    cache.write("(1, 2, 3)", b'{"rows": 2}', "winner")
    assert winners.for_matmul(1, 2, 3) == tilery.Schedule(rows=2)
    cache.write("(1, 2, 3)", stored, "winner")
    assert winners.for_matmul(1, 2, 3) is None


def test_a_winner_that_cannot_be_stored_serves_this_process(monkeypatch, tmp_path, shallow_wins):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILERY_CACHE_DIR", str(tmp_path / "file"))
    a, b, seen, plan = random((40, 256)), random((256, 50)), [], amx.plan_to_run
    with pytest.warns(RuntimeWarning, match="could not be stored"):
        assert tilery.tune(a, b).winner == {"block_k": 64}
    monkeypatch.setattr(amx, "plan_to_run", lambda *given: seen.append(given[-1]) or plan(*given))
    tilery.matmul(a, b)
    assert seen == [tilery.Schedule(block_k=64)]


@pytest.mark.parametrize("options", ["-m 2 --a bf16 --b mxfp4 --bias", "-m 9 --a u8 --b i8 --b-layout nk"])
def test_every_candidate_of_a_real_search_is_right(shell, monkeypatch, options):
    monkeypatch.setattr(search, "_TURN_SECONDS", 0)
    code, out, _ = shell(f"tune -n 100 -k 192 {options} --json")
    assert code == 0
    assert sum(each["cost"] is not None for each in json.loads(out)["trials"]) > 2


def test_an_absent_chip_is_ranked_by_its_report(shell, tmp_path):
    code, out, _ = shell("tune --target gfx942 -m 64 -n 64 -k 256 --a f16")
    assert code == 0
    assert "gfx942 is not here" in out
    assert "static report" in out
    assert not any((tmp_path / "cache").glob("*"))
    rows = [line.split() for line in out.split("\n\n")[0].splitlines()[1:] if "refused" not in line]
    costs = [float(row[1]) for row in rows]
    assert costs == sorted(costs)
    assert costs[0] < costs[-1]
    assert shell(f"compile --target gfx942 -m 64 -n 64 -k 256 --a f16 --schedule {rows[-1][0]}")[0] == 0


def test_a_users_kernel(monkeypatch):
    traced = []

    def add(x, total, *, rows=4):
        traced.append(rows)
        (part,) = tl.grid((x.shape[0], rows))
        tl.apply(lambda a, b: a + b + (rows == 16), total[part], total[part], x[part])

    monkeypatch.setattr(search, "_turn", lambda run: 1 / (run.keywords["rows"] or 1))
    make = tilery.kernel("m n -> m n", choices={"rows": (0, 4, 8, 16)})
    x, total = random((50, 9)), np.ones((50, 9), np.float32)
    found = make(add).tune(x, total)
    assert found.winner == {"rows": 8}
    assert [each.choice["rows"] for each in found.trials if each.failure] == [0, 16]
    assert (total == 1).all()
    traced.clear()
    np.testing.assert_array_equal(make(add)(x, total), x + 1)
    make(add)(x, rows=4)
    make(add)(x[:9])
    assert traced == [8, 4, 4]


def test_a_users_kernel_from_the_command_line(shell, monkeypatch):
    monkeypatch.setattr(search, "_turn", lambda run: abs(run.keywords["tiles"] - 15))
    assert "Stored tiles=16" in shell(f"tune {EXAMPLES}/gated_mlp.py -m 1 -n 64 -k 64")[1]
    assert "static report" in shell(f"tune {EXAMPLES}/gated_mlp.py --target gfx942 --seconds 1e-9")[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-m 0", "from 1 to"),
        ("-m 100000 -n 100000", "2^28"),
        ("-m 8 -n 8 -k 8 --seconds 0", "positive number"),
        ("--set rows=1", "your own kernel"),
        (f"{EXAMPLES}/gated_mlp.py", "--set k=N,n=N"),
        (f"{EXAMPLES}/matmul.py -m 1 -n 1 -k 1", "nothing to tune"),
    ],
)
def test_refusals(shell, options, message):
    code, _, errors = shell(f"tune {options}")
    assert code == 2
    assert message in errors
