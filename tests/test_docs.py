"""Run Python and console code blocks. `sh` blocks need a GPU, a cluster or an installation."""

import re
import shlex
import shutil

import pytest

from sfda_lightning.cli import main
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def read_code_blocks(page):
    return re.findall(r"```(python|console)\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(read_code_blocks, PAGES)), ids=lambda page: page.name)
def test_code_blocks_run(page, capsys):
    shutil.copytree(ROOT / "configs", "configs")
    namespace = {}
    for language, code in read_code_blocks(page):
        if language == "python":
            exec(code, namespace)
        for command in re.findall(r"^\$ sfda (.*)", code, re.MULTILINE):
            assert main(shlex.split(command)) == 0
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
