"""The FinOps Foundation's focus-validator. It needs Python 3.12, so it gets an environment of its own at first use."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

HOME = Path(__file__).parents[3] / ".cache/focus"
PINS = "focus-validator==2.2.1 pyarrow==20.0.0"  # later ones refuse the NumPy that it asks for


def failed_rules(text, folder):
    """The FOCUS 1.2 rules that this CSV breaks."""
    path, python = folder / "focus.csv", _python()
    path.write_text(text)
    [packages] = HOME.glob("lib/python3.12/site-packages")  # it finds its list of currencies only from here
    command = [python, "-m", "focus_validator.main", "--data-file", path, "--validate-version", "1.2"]
    report = subprocess.run(
        [*command, "--block-download"], cwd=packages, env={}, capture_output=True, text=True, check=True, timeout=600
    ).stdout
    passed, failed = map(int, re.search(r"Pass: (\d+) \| Fail: (\d+)", report).groups())
    rules = re.findall(r"(\S+): FAIL", report)
    assert passed > 100 and len(rules) == failed, report
    # It asks both that InvoiceId be null and that it not be, and passes their parent rule if either holds.
    return [rule for rule in rules if rule != "InvoiceId-C-005-C"]


def _python():
    python, installed = HOME / "bin/python", HOME / "installed"
    if not installed.exists() or installed.read_text() != PINS:
        if not shutil.which("micromamba"):
            give_up = pytest.fail if os.environ.get("RUNBREAKER_TEST_STRICT") == "1" else pytest.skip
            give_up("focus-validator is installed with micromamba, which is not on PATH")
        shutil.rmtree(HOME, ignore_errors=True)
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", HOME, "--override-channels"]
        subprocess.run([*create, "--channel", "conda-forge", "python=3.12", "pip"], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *PINS.split()], check=True)
        installed.write_text(PINS)
    return python
