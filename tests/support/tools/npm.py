"""The programs of tests/npm/package.json. They are installed at first use, and kept until their pins change."""

import fcntl
import shutil
import subprocess
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[3]
PINS, HOME = ROOT / "tests/npm", ROOT / ".cache/npm"


@cache
def node_modules():
    """Commands are in its `.bin`. A script finds the libraries if a link named node_modules beside it leads here."""
    HOME.mkdir(parents=True, exist_ok=True)
    lock, installed = (PINS / "package-lock.json").read_text(), HOME / "installed"
    with (HOME / "busy").open("w") as busy:
        fcntl.flock(busy, fcntl.LOCK_EX)
        if not installed.exists() or installed.read_text() != lock:
            installed.unlink(missing_ok=True)
            for name in (".npmrc", "package.json", "package-lock.json"):
                shutil.copy(PINS / name, HOME)
            subprocess.run(["npm", "ci", "--silent"], cwd=HOME, check=True)
            # The one install script that is needed: it puts Claude Code's binary in place.
            subprocess.run(["node", "node_modules/@anthropic-ai/claude-code/install.cjs"], cwd=HOME, check=True)
            installed.write_text(lock)
    return HOME / "node_modules"


if __name__ == "__main__":
    node_modules()
