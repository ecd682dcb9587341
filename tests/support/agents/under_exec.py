"""`runbreaker exec` as a process whose environment holds only what a test gives it."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from tests.support.processes import RUNBREAKER
from tests.support.standins.provider import KEYS

# Defines `call()`: a call of $0.0075 as the OpenAI SDK would make it, without that SDK's slow import.
CALLS = """
import json, os, sys, urllib.error, urllib.request
def call(model="gpt-4o"):
    body = {"model": model, "max_tokens": 500, "messages": [{"role": "user", "content": "tok " * 1000}]}
    headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "content-type": "application/json"}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    try:
        return urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)).status
    except urllib.error.HTTPError as error:
        return error.status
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


def bare(**variables):
    return {"PATH": f"{Path(RUNBREAKER).parent}{os.pathsep}{os.environ['PATH']}"} | variables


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
    options = {"capture_output": True, "text": True, "timeout": 240, "input": ""} | options
    return subprocess.run(command_line(flags, command, program), env=variables, check=False, **options)
