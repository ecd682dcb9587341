"""`make cluster`, as someone who has just cloned the project runs it."""

import re
import signal
import sys
from pathlib import Path

import psutil

from infra.local.kafka import free_ports
from tests.support.deployment import checked, http
from tests.support.processes import Process, eventually, free_port


def launcher(tmp_path, variables=None):
    edge, console = free_port(), free_port()
    options = ["--data", tmp_path / "data", "--ledgers", 1, "--edge-port", edge, "--console-port", console]
    arguments = ["-m", "infra.local.cluster", *options, "--kafka-port", free_ports(1)[0]]
    root = Path(__file__).parents[2]
    return Process(arguments, variables or {}, tmp_path / "log", [console], program=sys.executable, cwd=root)


def test_it_serves_stops_everything_at_ctrl_c_and_keeps_its_data(tmp_path):
    process = launcher(tmp_path)
    try:
        for start in (1, 2):
            process.start()
            eventually(lambda start=start: not process.running or process.output.count("  Kafka  ") == start, 240)
            assert process.running, process.output
            (token,) = set(re.findall(r"Owner token +(rbt_\w+)", process.output))
            keys, headers = f"{process.url}/api/v1/keys", {"Authorization": f"Bearer {token}"}
            checked(http.post(keys, json={"name": f"start {start}"}, headers=headers))
            assert len(checked(http.get(keys, headers=headers))["data"]) == start

            children = psutil.Process(process.pid).children(recursive=True)
            process.signal(signal.SIGINT)
            assert process.popen.wait(120) == 0
            assert len(children) >= 4
            assert [child for child in children if child.is_running()] == []
        assert "Traceback" not in process.output
    finally:
        process.stop(120)


def test_without_java_it_says_how_to_install_it(tmp_path):
    process = launcher(tmp_path, {"PATH": tmp_path}).start()
    assert process.popen.wait(120) == 1
    assert "needs `java`" in process.output
    assert "apt-get install" in process.output
