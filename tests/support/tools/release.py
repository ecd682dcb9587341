"""The released commits, installed from git history beside the code under test."""

import compileall
import os
import subprocess
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest

COMMITS = {1: "ce86a46", 2: "b413d8e"}  # by level
LATEST = max(COMMITS)
_ROOT = Path(__file__).resolve().parents[3]


@dataclass(frozen=True)
class Release:
    source: Path
    python: Path  # imports the release's runbreaker, and nothing of this checkout
    program: Path  # its `runbreaker` command


def unpack_release(folder, level, *paths):
    """Its files, or only those paths. Skips the test in a copy that lacks the commit."""
    commit = COMMITS[level]
    archive = subprocess.run(["git", "-C", _ROOT, "archive", commit, *paths], capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"the released commit {commit} is not in this copy's git history; try `git fetch --unshallow`")
    folder.mkdir(parents=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def install_release(folder, level):
    """Dependencies are borrowed, to spare their download. A path added so does not bring the checkout along."""
    source = unpack_release(folder / "source", level, "schemas", "streams", "services")
    compileall.compile_dir(source, quiet=2)  # once, even where Python is told to write no bytecode
    venv.create(folder / "venv", symlinks=True)
    [site] = (folder / "venv").glob("lib/*/site-packages")
    roots = [source / "schemas", source / "streams", source / "services", Path(pytest.__file__).parents[1]]
    (site / "release.pth").write_text("".join(f"{root}\n" for root in roots))
    python, program = folder / "venv/bin/python", folder / "venv/bin/runbreaker"
    program.write_text(f"#!{python}\nfrom runbreaker.cli.main import main\nmain()\n")
    program.chmod(0o755)
    where = "import runbreaker.ledger as found; print(found.__file__)"
    assert subprocess.check_output([python, "-P", "-c", where]).startswith(os.fsencode(source))
    return Release(source, python, program)
