"""The README's code runs, and the manual's links lead somewhere."""

import re
from pathlib import Path

import pytest
from helpers import run_python

ROOT = Path(__file__).parents[1]


def test_the_example_runs():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert "v_mfma_scale" in run_python(code)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\(([\w./-]+\.md)(?:#[\w-]+)?\)", page.read_text())
    assert [link for link in links if not (page.parent / link).is_file()] == []
