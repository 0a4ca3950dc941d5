"""Runs each page's `python` blocks in order, and the commands of the first pages."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from popart_autodiff_py.cli import main
from popart_autodiff_py.ir import opdef

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def commands(page):
    text = "".join(blocks(page, "sh")).replace("\\\n", " ")
    lines = re.findall(r"^(?:.* )?popart-autodiff (.*)$", text, re.M)
    return [shlex.split(line, comments=True) for line in lines]


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)
    titles = re.findall(r"^#+ (.*)$", prose, re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda p: p.name
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    code = "\n".join(blocks(page, "python"))
    if "import torch" in code:
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(opdef, "OPDEFS", dict(opdef.OPDEFS))
    exec(compile(code, page.name, "exec"), {"__name__": "page"})
    for arguments in commands(page) if page.name == "getting-started.md" else ():
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_a_page_refers_to_exists(page):
    text = page.read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([^)]+))?\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"
    for name, *arguments in commands(page):
        known = {
            flag for each in main.commands[name].params for flag in each.opts + each.secondary_opts
        }
        assert {word.split("=")[0] for word in arguments if word.startswith("--")} <= known
    for code in blocks(page, "py"):
        compile(code, page.name, "exec")
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text(encoding="utf-8")
