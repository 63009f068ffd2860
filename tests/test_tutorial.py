"""The tutorial's code runs, and prints what the page says that it does."""

import re
import runpy
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"


def blocks(kind):
    return re.findall(rf"^```{kind}\n(.*?)^```", PAGE.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def test_the_tutorial(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("tutorial.py").write_text("".join(blocks("python")))
    runpy.run_path("tutorial.py")
    assert capsys.readouterr().out == "".join(blocks("text"))
