"""Runs the `runbreaker` command against a console, as one of its members."""

import subprocess

from tests.support.processes import RUNBREAKER, environment


def start(client, *arguments, **variables):
    url = f"http://127.0.0.1:{client.server.port}"
    variables = environment(variables | {"RUNBREAKER_CONSOLE_URL": url, "RUNBREAKER_TOKEN": client.token})
    pipe = subprocess.PIPE
    return subprocess.Popen([RUNBREAKER, *map(str, arguments)], env=variables, stdout=pipe, stderr=pipe, text=True)


def run(client, *arguments, fails=False, **variables):
    """What the command printed, or its complaint."""
    process = start(client, *arguments, **variables)
    out, errors = process.communicate(timeout=120)
    assert (process.returncode != 0, "Traceback" in errors) == (fails, False), errors
    return errors if fails else out
