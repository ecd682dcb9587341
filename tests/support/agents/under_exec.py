"""`runbreaker exec` as a process whose environment holds only what a test gives it."""

import os
import re
import sqlite3
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from pathlib import Path

from msgspec import msgpack

from tests.support.processes import RUNBREAKER
from tests.support.standins.provider import KEYS

# Defines `call()`: a call of $0.0075 as the OpenAI SDK would make it, without that SDK's slow import.
CALLS = """
import json, os, sys, urllib.error, urllib.request
opener = urllib.request.build_opener()
def post(url, body, headers):
    data = None if body is None else json.dumps(body).encode()
    try:
        reply = opener.open(urllib.request.Request(url, data, headers | {"content-type": "application/json"}))
    except urllib.error.HTTPError as error:
        reply = error
    return reply.status, reply.read().decode()
def call(model="gpt-4o", url=None, key=None, **headers):
    body = {"model": model, "max_tokens": 500, "messages": [{"role": "user", "content": "tok " * 1000}]}
    headers["authorization"] = "Bearer " + (key or os.environ["OPENAI_API_KEY"])
    return post((url or os.environ["OPENAI_BASE_URL"]) + "/chat/completions", body, headers)[0]
"""
SUMMARY = re.compile(
    r"runbreaker: (\d+) calls?(?:, (\d+) refused)?, \$([\d.]+) spent of \$([\d.]+)\. Run (\S+) ([^.]+)\."
)


@dataclass
class Summary:
    calls: int
    refused: int
    spent: Decimal
    budget: Decimal
    id: str
    outcome: str


def summaries(text):
    return [
        Summary(int(calls), int(refused or 0), Decimal(spent), Decimal(budget), run_id, outcome)
        for calls, refused, spent, budget, run_id, outcome in SUMMARY.findall(text)
    ]


@cache
def _homes():
    return tempfile.TemporaryDirectory(prefix="exec-homes-")


def bare(**variables):
    """Each call gives a home of its own, so no test reads the real user's settings or writes to their account."""
    home = tempfile.mkdtemp(dir=_homes().name)
    path = f"{Path(RUNBREAKER).parent}{os.pathsep}{os.environ['PATH']}"
    return {"PATH": path, "HOME": home, "XDG_DATA_HOME": f"{home}/data"} | variables


def remote(org):
    return bare(RUNBREAKER_KEY=org.key, RUNBREAKER_EDGE_URL=org.edges[0])


def private(provider):
    """What a user of the three providers has set."""
    urls = {"OPENAI_BASE_URL": f"{provider.url}/v1", "ANTHROPIC_BASE_URL": provider.url}
    keys = {f"{name.upper()}_API_KEY": key for name, key in KEYS.items()}
    return bare(**urls, **keys, GOOGLE_GEMINI_BASE_URL=provider.url)


def python(code):
    return [sys.executable, "-I", "-c", CALLS + code]


def command_line(flags, command, program=RUNBREAKER):
    return [
        str(word) for word in (program, "exec", *(flags.split() if isinstance(flags, str) else flags), "--", *command)
    ]


def run_exec(flags, command, variables, program=RUNBREAKER, **options):
    assert "XDG_DATA_HOME" in variables
    options = {"capture_output": True, "text": True, "timeout": 240, "input": ""} | options
    return subprocess.run(command_line(flags, command, program), env=variables, check=False, **options)


def receipts_in(variables):
    """The charges in the account, read from its file, which is quicker than through ClickHouse."""
    ledger = sqlite3.connect(Path(variables["XDG_DATA_HOME"], "runbreaker/ledger.sqlite3"))
    records = [msgpack.decode(record) for (record,) in ledger.execute("SELECT record FROM events ORDER BY position")]
    ledger.close()
    return [each for record in records for each in record["receipts"] if each.get("cost")]


def waiting(flags, variables, code=""):
    """An exec whose command has made a call, and makes another for each line of its input."""
    pipe = subprocess.PIPE
    loop = "\nprint(call(), flush=True)\nfor line in sys.stdin: print(call(), flush=True)"
    line = command_line(flags, python(code + loop))
    process = subprocess.Popen(line, env=variables, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
    assert process.stdout.readline() == "200\n"
    return process
