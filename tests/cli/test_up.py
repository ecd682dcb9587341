"""`runbreaker up` and `demo` as a new user runs them."""

import re
import socket
from contextlib import suppress

import psutil

from tests.support.deployment import http
from tests.support.embedded import Embedded
from tests.support.processes import eventually, free_port, run
from tests.support.standins.provider import call_c


def call(org, run_id, budget):
    headers = {"Authorization": f"Bearer {org.key}", "x-recovea-run-id": run_id, "x-recovea-run-budget": budget}
    return http.post(f"{org.edges[0]}/v1/chat/completions", json=call_c(), headers=headers).status_code


def test_a_first_start_shows_a_token_once_and_sigkill_loses_nothing(tmp_path, provider):
    up = Embedded(tmp_path, provider.environment() | {"RUNBREAKER_OWNER_TOKEN": None})
    up.data.mkdir(0o755)
    up.process.options["umask"] = 0o022
    with up:
        (up.owner_token,) = eventually(lambda: re.findall(r"rbt_\w+", up.process.output))
        org = up.new_org()
        assert [call(org, "spent", "0.01"), call(org, "open", "1"), call(org, "spent", "0.01")] == [200, 200, 402]
        (console,) = psutil.Process(up.process.pid).children()
        up.process.kill()
        up.process.start().wait_until_ready()

        assert not console.is_running() or console.status() == psutil.STATUS_ZOMBIE
        assert call(org, "spent", "5") == 402
        assert org.run("open")["spent_usd"] == "0.010500"
        assert [each["kind"] for each in org.receipts("spent", at_least=5)] == [
            *("opened", "served", "tripped", "refused", "refused")
        ]
        assert "[BUDGET] run spent tripped: $0.010500 >= $0.010000" in up.process.output
        for path in up.data.rglob("*"):
            with suppress(FileNotFoundError):  # the history's parts come and go
                assert path.stat().st_mode & 0o077 == 0, path
        assert up.process.stop() == 0
        assert len(re.findall(r"rbt_\w+", up.process.output)) == 1
    stored = b"".join(path.read_bytes() for path in up.data.rglob("*") if path.is_file())
    assert not any(secret.encode() in stored for secret in (up.owner_token, org.token, org.key))


def test_calls_go_on_while_a_dead_console_is_started_again(tmp_path, provider):
    with Embedded(tmp_path, provider.environment()) as up:
        org = up.new_org()
        (console,) = psutil.Process(up.process.pid).children()
        console.kill()
        assert call(org, "r", "1") == 200
        eventually(lambda: "Starting it again" in up.process.output)
        up.process.wait_until_ready()
        assert len(org.receipts("r", "served")) == 1


def test_a_directory_in_use_is_refused(embedded):
    result = run("up", "--data", embedded.data, "--edge-port", 0, "--console-port", 0)
    assert result.returncode == 1
    assert "Another runbreaker is using" in result.stderr


def test_a_port_in_use_is_named_and_no_token_is_spent(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run("up", "--data", tmp_path, "--edge-port", port, "--console-port", 0)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"cannot listen on 127.0.0.1:{port}" in result.stderr
    assert "Traceback" not in result.stderr


def test_the_demo_stops_the_runaway_and_the_loop_and_no_other():
    result = run("demo", "--exit", "--edge-port", 0, "--console-port", 0)
    assert result.returncode == 0, result.stderr
    states = dict(re.findall(r"^(\w+)-\w+ +(\w+) ", result.stdout, re.MULTILINE))
    assert states == {"runaway": "tripped", "stuck": "tripped"} | dict.fromkeys(
        ("triage", "summarize", "research"), "finished"
    )
    spent, budget = re.search(r"^stuck-\w+ .*\$(\S+) +\$(\S+)", result.stdout, re.MULTILINE).groups()
    assert float(spent) < float(budget) / 20


def test_migrate_is_safe_to_repeat_with_and_without_a_console_on_the_directory(tmp_path, embedded):
    def migrate(directory):
        result = run("migrate", "--clickhouse", f"chdb://{directory}")
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout.splitlines()[-1]

    assert migrate(tmp_path / "new").startswith("ClickHouse: applied 0001")
    assert migrate(tmp_path / "new") == migrate(embedded.data / "history") == "ClickHouse: the tables are up to date."


def test_the_edge_is_ready_only_once_a_key_can_be_made(tmp_path):
    up = Embedded(tmp_path, {})
    up.process.ports.pop()  # so that only the edge is waited for
    with up:
        assert up.new_org().key


def test_commands_find_the_console_by_its_own_settings(embedded):
    port = embedded.console.rpartition(":")[2]
    variables = {"RUNBREAKER_TOKEN": embedded.new_org().token, "RUNBREAKER_HOST": "0.0.0.0"}
    assert "active" in run("keys", "list", variables=variables | {"RUNBREAKER_CONSOLE_PORT": port}).stdout
    both = {"RUNBREAKER_CONSOLE_PORT": free_port(), "RUNBREAKER_CONSOLE_URL": embedded.console}
    assert "active" in run("keys", "list", variables=variables | both).stdout


def test_the_history_is_private_and_a_signal_to_the_whole_group_stops_the_console_last(tmp_path, provider):
    (tmp_path / "data" / "history").mkdir(0o755, parents=True)
    with Embedded(tmp_path, provider.environment()) as up:
        org, history = up.new_org(), up.data / "history"
        assert [path for path in (history, *history.glob("*.sock")) if path.stat().st_mode & 0o077] == []
        (console,) = psutil.Process(up.process.pid).children()
        console.terminate()
        assert call(org, "r", "1") == 200
        assert len(org.receipts("r", "served")) == 1  # the same console stores it, and answers
        assert console.is_running()
        console.terminate()
        assert up.process.stop() == 0
        assert (console.is_running(), "ERROR" in up.process.output) == (False, False)
