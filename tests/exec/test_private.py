"""`runbreaker exec` with no server: its private edge and ledger."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import psutil
import pytest

from runbreaker.edge.settings import EdgeSettings
from runbreaker.runtime.private_edge import upstreams_of
from tests.support.agents.under_exec import bare, command_line, private, python, run_exec, summaries
from tests.support.embedded import Embedded
from tests.support.processes import eventually
from tests.support.standins.provider import KEYS


def waiting(flags, variables):
    """An exec whose command has made a call, and goes on until its input is closed."""
    pipe = subprocess.PIPE
    line = command_line(flags, python("print(call(), flush=True); sys.stdin.read()"))
    process = subprocess.Popen(line, env=variables, stdin=pipe, stdout=pipe, text=True)
    assert process.stdout.readline() == "200\n"
    return process


def test_several_run_at_once_with_the_users_key_and_leave_nothing(provider, tmp_path):
    variables, before = private(provider) | {"TMPDIR": str(tmp_path)}, len(provider.requests)
    command = python("print(dict(os.environ))\nwhile call() == 200: pass")
    with ThreadPoolExecutor() as pool:
        runs = pool.map(lambda flags: run_exec(flags, command, variables, cwd=tmp_path), ["--budget 0.01"] * 3)
    for done in runs:
        assert (done.returncode, KEYS["openai"] in done.stdout) == (124, False)
        assert [(each.calls, each.spent) for each in summaries(done.stderr)] == [(2, Decimal("0.015"))]
        assert len(done.stderr.splitlines()) == 1
    assert [each.headers["authorization"] for each in provider.requests[before:]] == [f"Bearer {KEYS['openai']}"] * 6
    assert list(tmp_path.iterdir()) == []


def test_any_budget_holds_and_a_model_newer_than_the_list_is_priced(provider):
    inner = command_line("--budget 100", python("print(call('gpt-5.99'))"))
    done = run_exec("--budget 400", inner, private(provider))
    assert (done.returncode, done.stdout) == (0, "200\n")
    assert [(each.budget, each.spent > 0) for each in summaries(done.stderr)] == [(100, True), (400, True)]


def test_an_upstream_with_a_providers_name_takes_its_place_in_sub_runs_too(provider):
    free = {"*": {"input_per_mtok": "0", "output_per_mtok": "0"}}
    upstreams = json.dumps({"openai": {"base_url": f"{provider.url}/v1", "prices": free}})
    inner = command_line("", python("while call('llama3') == 200: pass"))
    done = run_exec("--max-calls 3", inner, bare(RUNBREAKER_UPSTREAMS=upstreams))
    assert (done.returncode, [(each.calls, each.spent) for each in summaries(done.stderr)]) == (124, [(3, 0)] * 2)


@pytest.mark.parametrize(
    ("url", "names"),
    [
        ("https://openrouter.ai/api/v1", ["openai"]),
        ("https://api.openai.com/v1", []),
        ("http://127.0.0.1/v1", []),
        (None, []),
    ],
)
def test_a_known_service_behind_openais_base_url_has_its_own_prices(url, names):
    assert list(upstreams_of(EdgeSettings(openai_base_url=url, openai_api_key="sk-1"))) == names


def test_the_edge_goes_when_exec_is_killed(provider):
    with waiting("", private(provider)) as process:
        (edge,) = (each for each in psutil.Process(process.pid).children() if "private_edge" in str(each.cmdline()))
        assert not any(KEYS["openai"] in word or "rbk_" in word for word in edge.cmdline())
        process.kill()
        eventually(lambda: not edge.is_running() or edge.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize("token", ["given", "made"])
@pytest.mark.slow
def test_up_shows_what_data_kept(provider, tmp_path, token):
    data = ["--data", tmp_path / "data"]
    with waiting([*data, "--id", "first"], private(provider)):
        busy = run_exec(data, ["echo", "started"], private(provider))
    assert (busy.returncode, busy.stdout) == (125, "")
    assert f"Another runbreaker is using {tmp_path / 'data'}" in busy.stderr
    assert run_exec([*data, "--id", "second"], python("call(); call()"), private(provider)).returncode == 0

    with Embedded(tmp_path, {} if token == "given" else {"RUNBREAKER_OWNER_TOKEN": None}) as up:
        if token == "made":
            up.owner_token = eventually(lambda: re.search(r"Owner token.*: (\S+)", up.process.output))[1]

        def runs():
            return {run["id"]: (run["state"], run["spent_usd"]) for run in up.api("GET", "/runs").json()["data"]}

        eventually(lambda: runs() == {"first": ("finished", "0.007500"), "second": ("finished", "0.015000")})
        assert [key["name"] for key in up.api("GET", "/keys").json()["data"]] == ["exec"]


def test_a_bad_or_missing_setting_is_named_as_the_user_knows_it(tmp_path):
    done = run_exec("", ["true"], bare(OPENAI_API_KEY="sk-secret", OPENAI_BASE_URL="api.openai.com"))
    assert (done.returncode, "sk-secret" in done.stderr) == (125, False)
    assert done.stderr.startswith("runbreaker: OPENAI_BASE_URL: must be a URL")
    assert "fail without OPENAI_API_KEY or ANTHROPIC_API_KEY or" in run_exec("", ["true"], bare()).stderr
    (tmp_path / "claude").symlink_to("/bin/true")
    assert "fail without ANTHROPIC_API_KEY," in run_exec("", [tmp_path / "claude"], bare(OPENAI_API_KEY="sk-1")).stderr


def test_it_imports_nothing_that_is_slow_and_of_no_use_to_it():
    code = "import sys, runbreaker.runtime.private_edge; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert (
        loaded & {"aiokafka", "botocore", "chdb", "faust", "grpc", "runbreaker.console", "runbreaker.history"} == set()
    )
