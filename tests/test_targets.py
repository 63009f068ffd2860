"""The table of each target's evidence. Run as a program, this rewrites it."""

import json
from pathlib import Path

import simulators
import test_other_cpus

from tilery.catalog import TARGETS
from tilery.catalog.evidence import EMULATED, evidence

PAGE = Path(__file__).parents[1] / "docs" / "targets.md"
HEADINGS = "| target | also called | evidence | detail |\n"


def current_page():
    rows = [(f"`{name}`", ", ".join(target.aliases), *evidence(target)) for name, target in TARGETS.items()]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return f"{PAGE.read_text().partition(HEADINGS)[0]}{HEADINGS}|---|---|---|---|\n{table}"


def test_the_page_is_current():
    assert PAGE.read_text() == current_page(), "run `make docs`"


def test_machine_code_is_claimed_only_where_tests_run_it():
    claimed = {name for name, target in TARGETS.items() if evidence(target).level != EMULATED}
    assert claimed == {*simulators.BOCHS_MODELS, *simulators.QEMU_MODELS}
    assert claimed - set(test_other_cpus.CASES) == {"znver3", "sapphirerapids"}  # the host's tests, and test_amx.py


def test_the_command_shows_the_same(shell):
    out = shell("targets")[1]
    rows = {row["name"]: row for row in json.loads(shell("targets --json")[1])}
    for name, target in TARGETS.items():
        said = "\n".join(line for line in out.splitlines() if line.startswith(f"{name} "))
        assert all(words in said for words in (*evidence(target), *target.aliases))
        assert rows[name]["evidence"] == evidence(target)._asdict()
    assert rows["host"]["runs_here"]
    assert rows["haswell"]["runs_here"] != rows["cortex-a72"]["runs_here"]


if __name__ == "__main__":
    PAGE.write_text(current_page())
