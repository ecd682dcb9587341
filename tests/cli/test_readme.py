"""The README's quick start works as printed, the docs stay short, and every link leads somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import environment

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()
PAGES = sorted(ROOT.glob("docs/*.md"))


@pytest.mark.slow
def test_the_quick_start_ends_at_the_runs_line(embedded):
    arguments = shlex.split(re.search(r"RUNBREAKER_TOKEN=\S+ runbreaker ([^#]+)", README)[1])
    made = embedded.command(*arguments, RUNBREAKER_TOKEN=embedded.new_org().token)
    key = re.search(r"rbk_\w+", made.stdout)[0]
    script = re.search(r"```python\n(.*?)```", README, re.DOTALL)[1]
    command = [sys.executable, "-c", script.replace("http://127.0.0.1:8400", embedded.edges[0])]
    result = subprocess.run(
        command, env=environment({"RUNBREAKER_KEY": key}), capture_output=True, text=True, timeout=120, check=False
    )
    assert "402" in result.stderr
    assert re.search(r'ends with 402: "(.*)"', script)[1] in result.stderr.splitlines()[-1]


def test_the_docs_stay_short_and_the_readme_lists_every_page():
    assert sum(page.stat().st_size for page in PAGES) < 180_000
    assert [page.name for page in PAGES if f"(docs/{page.name})" not in README] == []


@pytest.mark.parametrize("page", [ROOT / "README.md", ROOT / "CHANGELOG.md", *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], path
