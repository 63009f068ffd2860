"""What the package declares, and what it says when an extra is missing."""

import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from tilery import errors

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
EXTRAS = {name: needs for name, needs in PROJECT["optional-dependencies"].items() if name not in ("test", "bench")}


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_missing_extra_is_installed_by_its_own_requirements(monkeypatch, extra):
    monkeypatch.setattr(sys, "executable", "/my venv/python")
    for pip, start in ((True, "'/my venv/python' -m pip install"), (None, "uv pip install --python '/my venv/python'")):
        monkeypatch.setattr("importlib.util.find_spec", lambda _, pip=pip: pip)
        command = str(errors.missing_extra("It", extra)).partition("run: ")[2]
        assert shlex.split(command) == shlex.split(start) + EXTRAS[extra]
