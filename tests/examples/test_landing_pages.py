"""examples/landing_pages.py and the code in docs/client.md, run as a user runs them."""

import os
import re
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "landing_pages.py"


@pytest.fixture
def python(org, tmp_path):
    def run(*arguments, key=org.key):
        variables = os.environ | {"RUNBREAKER_EDGE_URL": org.edges[-1], "RUNBREAKER_KEY": key}
        return subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=variables, capture_output=True, text=True)

    return run


def outcomes(org, result, folder):
    """For each variant: its run's state, its spend, and how many paragraphs and images its page has."""
    assert result.returncode == 0, result.stderr
    found = {}
    for run_id, name in re.findall(r"^(page-(\w+)-\w+)", result.stdout, re.MULTILINE):
        run, page = org.run(run_id), (folder / "pages" / f"{name}.html").read_text()
        found[name] = run["state"], Decimal(run["spent_usd"]), page.count("<p>"), page.count("<figure")
    return found


def cost(turns, images):
    return turns * Decimal("0.0105") + images * Decimal("0.08")


def test_one_variant_stops_before_its_next_tool_and_keeps_its_page_while_the_others_finish(org, python, tmp_path):
    result = python(EXAMPLE, "--model", "m")
    assert outcomes(org, result, tmp_path) == {
        "minimal": ("finished", cost(3, 2), 3, 2),
        "product": ("finished", cost(5, 4), 5, 4),
        "story": ("finished", cost(7, 6), 7, 6),
        "gallery": ("tripped", cost(12, 11), 12, 11),  # its twelfth reply crossed the line and asked for an image
    }
    assert result.stdout.count("partial: Run budget reached") == 1


def test_a_final_answer_that_crosses_the_line_is_kept(org, python, tmp_path):
    result = python(EXAMPLE, "--model", "m", "--budget", str(cost(2, 2) + Decimal("0.001")))
    assert outcomes(org, result, tmp_path)["minimal"] == ("tripped", cost(3, 2), 3, 2)
    assert re.search(r"page-minimal.* finished", result.stdout)


@pytest.mark.parametrize(("key", "words"), [("", "RUNBREAKER_KEY"), ("wrong", "key")])
def test_a_missing_or_wrong_key_is_told_in_a_line(python, tmp_path, key, words):
    result = python(EXAMPLE, key=key)
    assert (result.returncode, result.stderr.count("\n"), words in result.stderr) == (1, 1, True)
    assert not list(tmp_path.iterdir())


def test_the_code_in_the_clients_manual_runs(python):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "client.md").read_text(), re.DOTALL)
    results = [python("-c", block) for block in blocks]
    assert [result.stderr for result in results] == [""] * 3
    assert results[0].stdout.splitlines()[-1].startswith("Stopped at $0.08")  # a third hold would not fit
    assert [result.stdout for result in results[1:]] == ["0.030000\n"] * 2
