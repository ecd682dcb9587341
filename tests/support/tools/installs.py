"""Programs that tests install into .cache at first use. Each set of pins has a folder, so checkouts can share them."""

import fcntl
import hashlib
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]


def installed(name, pins, install):
    """The folder in which `install(folder)` has run once for the file `pins`."""
    home = ROOT / ".cache" / f"{name}-{hashlib.sha256(pins.read_bytes()).hexdigest()[:12]}"
    home.mkdir(parents=True, exist_ok=True)
    with (home / "busy").open("w") as busy:
        fcntl.flock(busy, fcntl.LOCK_EX)
        if not (home / "installed").exists():
            install(home.resolve())
            (home / "installed").touch()
    return home.resolve()


def python_with(requirements):
    """The Python of an environment that has these pins and nothing else."""

    def install(home):
        subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", home / "venv"], check=True)
        pip = [sys.executable, "-m", "pip", "--python", home / "venv/bin/python"]
        subprocess.run([*pip, "install", "-q", "--no-compile", "--no-deps", "-r", requirements], check=True)

    return installed(requirements.stem, requirements, install) / "venv/bin/python"
