"""The manual's code blocks run, and its links resolve."""

import re
import shlex
from pathlib import Path

import pytest

from shapeform.cli import main
from shapeform.compare.splits import Splits

ROOT = Path(__file__).parents[1]
parametrize_pages = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)


@parametrize_pages
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Splits, "repeats", 2)  # further repeats run the same code
    namespace = {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S):
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        elif language == "toml":
            Path("study.toml").write_text(code)
        elif language == "sh":
            for command in re.findall(r"^shapeform (.*)", code, re.M):
                assert main(shlex.split(command)) == 0


@parametrize_pages
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.is_file()
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in linked.read_text("utf-8").lower()
