"""Starts the private edge, which only the full distribution has. `runbreaker.runtime.private_edge` is the other end."""

import json
import os
import re
import subprocess
import sys
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Final
from urllib.request import getproxies_environment, proxy_bypass

from runbreaker.exec import ExecError, say
from runbreaker.exec.clouds import Clouds
from runbreaker.exec.environment import KEY_VARIABLES, LOOPBACK, URL_VARIABLES, address

_STOP_SECONDS: Final = 20
_CALLS: Final = {"claude": ["anthropic"], "codex": ["openai"], "gemini": ["gemini"]}
# Collecting garbage while it imports would only slow its start.
_START: Final = "import gc; gc.disable(); from runbreaker.runtime.private_edge import main; main()"


@contextmanager
def private_edge(given: Namespace, budget: str | None, clouds: Clouds) -> Iterator[tuple[str, str, dict[str, str]]]:
    """Yields its URL, a key, and the base URL variables of providers for which it has a named upstream.

    It has a session of its own, which the terminal's signals do not reach.
    """
    if find_spec("runbreaker.cli") is None:
        raise ExecError(
            "RUNBREAKER_KEY is not set, and runbreaker-client has no edge of its own. "
            "Set RUNBREAKER_KEY and RUNBREAKER_EDGE_URL, or install runbreaker in full."
        )
    variables, sources = _settings(os.environ, clouds)
    _warn_if_keyless(Path(given.command[0]).name, sources)
    flags = [f"--{name}={value}" for name, value in (("data", given.data), ("budget", budget)) if value]
    command = [sys.executable, "-P", "-c", _START, *flags]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=variables, stdin=pipe, stdout=pipe, start_new_session=True) as edge:
        assert edge.stdin is not None and edge.stdout is not None
        try:
            reply = json.loads(edge.stdout.readline() or "{}")
            if "url" not in reply:
                problem = reply.get("error", "The private edge did not start.")
                for name, source in sources.items():
                    problem = re.sub(rf"{re.escape(name)} \(--[\w-]+\)|{re.escape(name)}\b", source, problem)
                raise ExecError(problem)
            url, named = reply["url"], URL_VARIABLES.keys() & reply["upstreams"]
            addresses = {URL_VARIABLES[name][0]: address(f"{url}/upstreams/{name}", name) for name in named}
            yield url, reply["key"], addresses
        finally:
            edge.stdin.close()  # so it also stops if this process is killed
            try:
                edge.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                edge.kill()


def _warn_if_keyless(program: str, settings: Collection[str]) -> None:
    providers = _CALLS.get(program, list(KEY_VARIABLES))
    ways = tuple(f"RUNBREAKER_{name.upper()}" for name in (*providers, "upstreams"))
    if not any(setting.startswith(ways) for setting in settings):
        keys = " or ".join(KEY_VARIABLES[provider][0] for provider in providers)
        say(f"Calls will fail without {keys}, or else RUNBREAKER_KEY. A subscription's sign-in cannot be used.")


def _settings(given: Mapping[str, str], clouds: Clouds) -> tuple[dict[str, str], dict[str, str]]:
    """The edge's variables, and the name under which the user gave each setting. Those of `up` come first."""
    variables = {name: value for name, value in given.items() if value.strip()}
    if not variables.keys() & {"RUNBREAKER_UPSTREAMS", "RUNBREAKER_UPSTREAMS_FILE"}:
        variables |= clouds.edge_settings()
    sources = {name: name for name in variables if name.startswith("RUNBREAKER_")}
    for provider in KEY_VARIABLES:
        key, url = f"RUNBREAKER_{provider.upper()}_API_KEY", f"RUNBREAKER_{provider.upper()}_BASE_URL"
        if key in variables or f"{key}_FILE" in variables:
            continue
        for setting, names in ((key, KEY_VARIABLES[provider]), (url, URL_VARIABLES[provider])):
            if source := next((name for name in (setting, *names) if name in variables), None):
                variables[setting], sources[setting] = variables[source], source
    if anthropic := variables.get("RUNBREAKER_ANTHROPIC_BASE_URL"):  # the AI SDK's users end it in /v1
        variables["RUNBREAKER_ANTHROPIC_BASE_URL"] = anthropic.strip().rstrip("/").removesuffix("/v1")
    addresses = " ".join(variables[name] for name in sources if name.endswith(("_BASE_URL", "_UPSTREAMS")))
    hosts = [host.strip("[]") for host in re.findall(r"://(\[.*?\]|[\w.-]+)", addresses)]
    direct = any(host in LOOPBACK or proxy_bypass(host) for host in hosts)  # the edge proxies all calls or none
    proxy = getproxies_environment().get("https")
    if proxy and not direct and "RUNBREAKER_PROVIDER_PROXY_FILE" not in variables:
        variables.setdefault("RUNBREAKER_PROVIDER_PROXY", proxy if "://" in proxy else f"http://{proxy}")
        sources.setdefault("RUNBREAKER_PROVIDER_PROXY", "HTTPS_PROXY")
    return variables, sources
