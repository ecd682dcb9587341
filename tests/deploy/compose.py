"""The services of docker-compose.yml as processes on loopback, with the commands and variables that it gives them."""

import json
import re
import socket
import sys
from contextlib import ExitStack
from graphlib import TopologicalSorter

from infra.local.jars import class_path, java
from infra.local.kafka import QUICK_JVM, free_ports
from tests.deploy.tools import ROOT, attempt, output, serving, tool

ROLES = {"edge": 8400, "console": 8401, "ledger": 8402}
_PORTS = (*ROLES.values(), 8123, 9092, 19092, 19093)
# A listener with no host would take every interface.
_ADDRESS = re.compile(rf"(?:kafka|clickhouse|127\.0\.0\.1|(?<=//)):({'|'.join(map(str, _PORTS))})\b")


def config(env_file, **variables):
    """The file as Compose itself resolves it."""
    command = (tool("docker-compose"), "--env-file", env_file, "--file", "docker-compose.yml", "config")
    return json.loads(output(*command, "--format=json", env=variables))


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Stack:
    def __init__(self, services, image, folder):
        self.services, self.image, self.folder = services, image, folder
        self.ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
        self.servers = {}
        self._running = ExitStack()

    def address(self, port):
        return f"127.0.0.1:{self.ports[port]}"

    def url(self, role):
        return f"http://{self.address(ROLES[role])}"

    def order(self):
        needs = {name: service.get("depends_on", {}) for name, service in self.services.items()}
        return list(TopologicalSorter(needs).static_order())

    def start(self, name):
        home = self.folder / name
        home.mkdir(exist_ok=True)
        match name:
            case "kafka":
                self._start_kafka(home)
            case "clickhouse":
                command = [sys.executable, "-m", "tests.deploy.clickhouse_front", str(self.ports[8123]), home]
                self._serve(name, command, lambda: _listening(self.ports[8123]), self._variables(name), ROOT)
            case "migrate":
                output(*self._command(name), env=self._environment(name), cwd=home)
            case _:
                self._serve(name, self._command(name), lambda: self.healthy(name), self._environment(name), home)

    def healthy(self, name):
        """By the service's own health check."""
        kind, *command = self.services[name]["healthcheck"]["test"]
        assert kind == "CMD"
        command[-1] = re.sub(r"\d+$", lambda port: str(self.ports[int(port[0])]), command[-1])
        return attempt(*command, env=self.image.env).returncode == 0

    def execute(self, name, *command):
        """As `docker compose exec` would."""
        return output(*command, env=self._environment(name), cwd=self.folder / name)

    def close(self):
        self._running.close()

    def _serve(self, name, command, ready, env, folder):
        log = self.folder / f"{name}.log"
        self.servers[name] = self._running.enter_context(serving(command, log, env=env, cwd=folder))
        self.servers[name].wait_until(ready)

    def _command(self, name):
        return [*self.image.entrypoint, *self.services[name]["command"]]

    def _variables(self, name):
        given = self.services[name]["environment"]
        return {key: _ADDRESS.sub(lambda found: self.address(int(found[1])), value) for key, value in given.items()}

    def _environment(self, name):
        addresses = {"RUNBREAKER_HOST": "127.0.0.1", "RUNBREAKER_DATA": str(self.folder / name)}
        if name in ROLES:
            addresses[f"RUNBREAKER_{name.upper()}_PORT"] = str(self.ports[ROLES[name]])
        return self.image.env | self._variables(name) | addresses

    def _start_kafka(self, home):
        """The image's launcher is a class in Kafka's own jar: it turns the variables into a formatted broker."""
        env = self._variables("kafka") | {"KAFKA_LOG_DIRS": str(home / "data")}
        assert env["KAFKA_LISTENERS"].count("://127.0.0.1:") == env["KAFKA_LISTENERS"].count("://")
        folders = {name: home / name for name in ("default", "mounted", "final")}
        for folder in folders.values():
            folder.mkdir(exist_ok=True)
        for name in ("server.properties", "log4j2.yaml", "tools-log4j2.yaml"):
            (folders["default"] / name).touch()
        jvm = [java(), *QUICK_JVM, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", class_path()]
        options = [f"--{name}-configs-dir={folder}" for name, folder in folders.items()]
        setup = attempt(*jvm, "kafka.docker.KafkaDockerWrapper", "setup", *options, env=env)
        assert setup.returncode == 0 or "already formatted" in setup.stdout + setup.stderr, setup.stderr
        broker = [*jvm, "kafka.Kafka", folders["final"] / "server.properties"]
        self._serve("kafka", broker, lambda: self.healthy("kafka"), env, home)
