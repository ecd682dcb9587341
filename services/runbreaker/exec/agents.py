"""Flags that send Claude Code and Codex to the edge. The user's own configuration files are never touched.

Codex takes no address from a variable, and the `env` of Claude Code's settings wins over the real one.
"""

import json
import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Final

from runbreaker.exec.clouds import Clouds

_PACKAGES: Final = {"@anthropic-ai/claude-code": "claude", "@openai/codex": "codex"}
_PACKAGE_RUNNERS: Final = {"npx", "pnpx", "bunx"}


def flags_for(pointing: Mapping[str, str], clouds: Clouds, folder: Path) -> dict[str, list[str]]:
    """Each agent's flags. Any user can read a command line, so the token goes in a file in the private `folder`."""
    # Claude Code asks the user before it uses an API key, but takes an auth token without asking.
    claude = {"ANTHROPIC_AUTH_TOKEN": pointing["RUNBREAKER_KEY"], "ANTHROPIC_API_KEY": ""}
    claude["ANTHROPIC_BASE_URL"] = pointing["ANTHROPIC_BASE_URL"]
    claude |= clouds.pointing_at(pointing["RUNBREAKER_EDGE_URL"]) | dict.fromkeys(clouds.credentials, "")
    settings = folder / "claude-settings.json"
    settings.write_text(json.dumps({"env": claude}))
    codex = {
        "name": "runbreaker",
        "base_url": pointing["OPENAI_BASE_URL"],
        "env_key": "RUNBREAKER_KEY",
        "wire_api": "responses",
        "stream_max_retries": 1,  # it would ask five more times after a 402
    }
    table = ",".join(f"{name}={json.dumps(value)}" for name, value in codex.items())
    return {
        "claude": ["--settings", str(settings)],
        "codex": ["-c", 'model_provider="runbreaker"', "-c", f"model_providers.runbreaker={{{table}}}"],
    }


def with_flags(words: Sequence[str], flags: Mapping[str, list[str]]) -> list[str]:
    """The command with its flags, if it is one of those agents or has npx start one."""
    at, name = 0, Path(words[0]).name
    if name in _PACKAGE_RUNNERS:
        at = next((index for index, word in enumerate(words) if index and not word.startswith("-")), 0)
        package = re.sub(r"(?<=.)@.*", "", words[at])
        name = _PACKAGES.get(package, package)
    return [*words[: at + 1], *flags.get(name, ()), *words[at + 1 :]]


def path_with_flags(path: str, flags: Mapping[str, list[str]], folder: Path) -> str:
    """A PATH on which each agent that is installed gets its flags, for when a script or a Makefile starts it."""
    found = {name: program for name in flags if (program := shutil.which(name, path=path))}
    if not found:
        return path
    (scripts := folder / "bin").mkdir()
    for name, program in found.items():
        (scripts / name).write_text(
            f'#!/bin/sh\nexec {shlex.join([str(Path(program).absolute()), *flags[name]])} "$@"\n'
        )
        (scripts / name).chmod(0o700)
    return f"{scripts}{os.pathsep}{path}"
