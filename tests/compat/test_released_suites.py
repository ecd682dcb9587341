"""The release's own end-to-end, client and API tests, run against this code."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compat.differences import ADAPTED, CORRECTED, LEFT_OUT
from tests.support.processes import RUNBREAKER
from tests.support.tools.release import unpack_release

SHARED = Path(__file__).resolve().parents[3] / "shared"
SUITES = {"e2e": "e2e", "api": "console", "client": "client", "released-client": "client"}


def edited_tests(folder):
    files = ("tests", "infra", "pyproject.toml", "services/runbreaker/console/api/openapi.json")
    tree = unpack_release(folder / "release", 1, *files)
    (folder / "shared").symlink_to(SHARED)
    for edit in [*ADAPTED, *CORRECTED]:
        paths = [path for path in (tree / "tests").glob(edit.path) if edit.released in path.read_text()]
        assert paths, f"matches nothing: {edit}"
        for path in paths:
            path.write_text(path.read_text().replace(edit.released, edit.present))
    return tree


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory, release, broker):
    """The chosen suites, side by side, since they mostly wait. RUNBREAKER_TEST_RELEASED is a `-k` for them."""
    folder = tmp_path_factory.mktemp("released-tests")
    tree, started = edited_tests(folder), {}
    programs = {"RELEASED_PROGRAM": str(release.program), "PRESENT_PROGRAM": RUNBREAKER}
    variables = os.environ | programs | {"RUNBREAKER_TEST_KAFKA": broker}
    options = ["-q", "--tb=short", "--show-capture=no", "-k", os.environ.get("RUNBREAKER_TEST_RELEASED", "")]
    options += [f"--deselect={name}" for name in LEFT_OUT]
    for name in (item.callspec.params["name"] for item in request.session.items if item.module is request.module):
        python = release.python if name == "released-client" else sys.executable
        command = [python, "-m", "pytest", *options, f"--basetemp={folder / name}", f"tests/{SUITES[name]}"]
        log = folder / f"{name}.log"
        with log.open("w") as output:
            started[name] = subprocess.Popen(command, cwd=tree, env=variables, stdout=output, stderr=output), log
    yield started
    for process, _ in started.values():
        process.send_signal(signal.SIGINT)  # so that it stops its servers
        process.wait()


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", SUITES)
def test_the_released_tests_pass(runs, name):
    """`released-client` is a program that keeps the old package while the gateway is upgraded."""
    process, log = runs[name]
    status = process.wait()
    print(log.read_text())
    assert status == 0, log.read_text().rpartition("short test summary info")[2]
