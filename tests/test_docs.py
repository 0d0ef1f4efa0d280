"""The README, the manual and the examples run as written."""

import doctest
import re
import runpy
from pathlib import Path

import numpy as np
import pyro
import pytest
import torch

import pyro_urcd as urcd

ROOT = Path(__file__).parent.parent
PAGES = {
    path.name: blocks
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.DOTALL))
}


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_first_example_is_short():
    assert len(PAGES["README.md"][0].splitlines()) < 20


def test_docstring_examples_hold():
    names = {"urcd": urcd, "pyro": pyro, "dist": pyro.distributions, "torch": torch, "np": np}
    runner, finder = doctest.DocTestRunner(), doctest.DocTestFinder()
    for name in urcd.__all__:
        for test in finder.find(getattr(urcd, name), globs=names):
            runner.run(test)
    assert runner.tries > 0
    assert runner.failures == 0


@pytest.mark.parametrize("page", PAGES)
def test_code_blocks_run(page):
    exec(compile("\n".join(PAGES[page]), page, "exec"), {"__name__": "page"})


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_examples_run_and_report(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert not re.search(r"\bnan\b|^$", capsys.readouterr().out.strip())
