"""The programs of tests/npm/package.json."""

import shutil
import subprocess
from functools import cache

from tests.support.tools.installs import ROOT, installed

PINS = ROOT / "tests/npm"


@cache
def node_modules():
    """Commands are in its `.bin`. A script finds the libraries if a link named node_modules beside it leads here."""
    return installed("npm", PINS / "package-lock.json", _install) / "node_modules"


def _install(home):
    for name in (".npmrc", "package.json", "package-lock.json"):
        shutil.copy(PINS / name, home)
    subprocess.run(["npm", "ci", "--silent"], cwd=home, check=True)
    # The only install scripts that are needed: each puts its program's binary in place.
    for script in ("@anthropic-ai/claude-code/install.cjs", "opencode-ai/postinstall.mjs"):
        subprocess.run(["node", f"node_modules/{script}"], cwd=home, check=True)


if __name__ == "__main__":
    node_modules()
