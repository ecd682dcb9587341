"""The last release's own end-to-end, client and API tests, run against this code."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compat.differences import ADAPTED, CHANGED, LEFT_OUT
from tests.support.processes import RUNBREAKER
from tests.support.tools.release import LATEST, unpack_release

SHARED = Path(__file__).resolve().parents[3] / "shared"
SUITES = {
    "e2e-embedded": ("e2e", "not kafka"),
    "e2e-kafka": ("e2e", "kafka"),
    "api": ("console", ""),
    "client": ("client", ""),
    "released-client": ("client", ""),  # a program that keeps the old package while the gateway is upgraded
}


@pytest.fixture
def tree(tmp_path):
    files = ("tests", "infra", "docs", "pyproject.toml", "services/runbreaker/console/api/openapi.json")
    (tmp_path / "shared").symlink_to(SHARED)
    return unpack_release(tmp_path / "release", LATEST, *files)


def edit_tests(tree, edits):
    for edit in edits:
        paths = [path for path in (tree / "tests").glob(edit.path) if edit.released in path.read_text()]
        assert paths, f"matches nothing: {edit}"
        for path in paths:
            path.write_text(path.read_text().replace(edit.released, edit.present))


@pytest.mark.timeout(1800)
@pytest.mark.tools
@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in SUITES])
def test_the_released_tests_pass(request, tmp_path, tree, releases, name):
    """RUNBREAKER_TEST_RELEASED is a `-k` that picks some of them."""
    (folder, chosen), release = SUITES[name], releases(LATEST)
    keeps_package = name == "released-client"
    edit_tests(tree, [*CHANGED, *(edit for edit in ADAPTED if not (keeps_package and edit.why == "moved"))])
    variables = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    variables |= {"RELEASED_PROGRAM": str(release.program), "PRESENT_PROGRAM": RUNBREAKER}
    if chosen == "kafka":
        variables["RUNBREAKER_TEST_KAFKA"] = request.getfixturevalue("broker")
    picked = " and ".join(f"({each})" for each in (chosen, os.environ.get("RUNBREAKER_TEST_RELEASED")) if each)
    options = ["-q", "--tb=short", "--show-capture=no", "-k", picked, f"--basetemp={tmp_path / 'tmp'}"]
    options += [f"--deselect=tests/{test}" for test in LEFT_OUT]
    command = [release.python if keeps_package else sys.executable, "-m", "pytest", *options, f"tests/{folder}"]
    log = tmp_path / "log"
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=tree, env=variables, stdout=output, stderr=output)
    try:
        process.wait()
    finally:
        process.send_signal(signal.SIGINT)  # so that it stops its servers
        process.wait()
        print(log.read_text())
    assert process.returncode == 0, log.read_text().rpartition("short test summary info")[2]
