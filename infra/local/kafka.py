"""Real Apache Kafka brokers (KRaft) on loopback, which can be stopped, killed and started again on the same data.

`python -m infra.local.kafka` runs them in the foreground.
"""

import asyncio
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import click
from aiokafka.admin import AIOKafkaAdminClient

from infra.local.jars import class_path, java
from runbreaker.log.private import make_private_folder
from runbreaker.schemas.errors import SetupError

HOST = "127.0.0.1"
START_SECONDS = 180
_CLUSTER_ID = "cnVuYnJlYWtlci1sb2NhbA"
# The optimizing compiler and a parallel collector would take the cores that the processes under test need.
QUICK_JVM = ("-Xms64m", "-Xmx512m", "-Xss512k", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData")
# For benchmarks: slower to start and to warm up, faster after that.
STEADY_JVM = ("-Xms512m", "-Xmx512m")
# For a lone broker that must outlast a power cut. `migrate` can set this on its topics, but not on Kafka's own.
SYNC_EVERY_RECORD = {"log.flush.interval.messages": 1}


@dataclass(frozen=True)
class Security:
    """Two more listeners on each broker: SASL (PLAIN, SCRAM and OAUTHBEARER) over TLS, and mutual TLS."""

    keystore: Path  # PEM: the broker's PKCS #8 key, then its certificate
    authority: Path  # PEM: who signs the clients' certificates
    username: str
    password: str


def free_ports(count: int) -> list[int]:
    """Below the range that the kernel hands to outgoing connections, so a port stays free during a restart."""
    ports: set[int] = set()
    while len(ports) < count:
        with suppress(OSError), socket.create_server((HOST, 10_000 + secrets.randbelow(9000))) as probe:
            ports.add(probe.getsockname()[1])
    return list(ports)


class Broker:
    def __init__(self, folder: Path, port: int, properties: Mapping[str, object], jvm: Sequence[str]) -> None:
        self.folder, self.port = folder, port
        self.environment: dict[str, str] | None = None
        self.log = folder / "broker.log"
        self.process: subprocess.Popen[bytes] | None = None
        self._properties = {**properties, "log.dirs": folder / "log"}
        self._jvm = jvm

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def launch(self, format_options: Sequence[str] = ()) -> None:
        """Start the process, without waiting for it to serve."""
        try:
            socket.create_server((HOST, self.port)).close()
        except OSError as error:
            raise SetupError(f"Kafka cannot listen on {HOST}:{self.port}: {error.strerror}") from None
        make_private_folder(self.folder)
        config = self.folder / "server.properties"
        config.write_text("".join(f"{name}={value}\n" for name, value in self._properties.items()))
        command = [java(), *self._jvm, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", class_path()]
        with self.log.open("ab") as log:
            if not (self.folder / "log" / "meta.properties").exists():
                storage = ["kafka.tools.StorageTool", "format", "-t", _CLUSTER_ID, "-c", config, *format_options]
                if subprocess.run([*command, *storage], stdout=log, stderr=log, check=False).returncode:
                    raise self._failure("could not format its directory")
            # Its own session, so that Ctrl-C reaches it only after its clients have stopped.
            self.process = subprocess.Popen(
                [*command, "kafka.Kafka", config], env=self.environment, stdout=log, stderr=log, start_new_session=True
            )

    def wait(self, brokers: int) -> None:
        """Until this broker serves, and knows of that many."""
        deadline = time.monotonic() + START_SECONDS
        with ThreadPoolExecutor(1) as thread:  # the caller may be inside an event loop of its own
            while thread.submit(asyncio.run, self._brokers_seen()).result() < brokers:
                if not self.running:
                    raise self._failure("exited")
                if time.monotonic() > deadline:
                    raise self._failure(f"did not start in {START_SECONDS} seconds")
                time.sleep(0.2)

    def stop(self) -> None:
        if self.process is not None:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(20)
            self.kill()

    def kill(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    async def _brokers_seen(self) -> int:
        try:
            socket.create_connection((HOST, self.port), 1).close()
        except OSError:
            return 0
        admin = AIOKafkaAdminClient(bootstrap_servers=f"{HOST}:{self.port}", request_timeout_ms=5000)
        try:
            await admin.start()
            return len((await admin.describe_cluster())["brokers"])
        except Exception:
            return 0
        finally:
            await admin.close()

    def _failure(self, what: str) -> SetupError:
        return SetupError(f"Kafka {what}. The end of {self.log}:\n{self.log.read_text(errors='replace')[-2000:]}")


class LocalKafka:
    """Each broker is also a controller, so of three, one may be away. With `port`, the ports count up from it.

    Each name in `relayed` is a further listener. It advertises another port, which the caller must relay to it.
    """

    def __init__(
        self,
        folder: Path,
        *,
        brokers: int = 1,
        port: int | None = None,
        security: Security | None = None,
        relayed: Sequence[str] = (),
        properties: Mapping[str, object] | None = None,
        jvm: Sequence[str] = QUICK_JVM,
    ) -> None:
        if (existing := len(list(folder.glob("broker-*")))) not in (0, brokers):
            raise SetupError(f"{folder} holds the data of {existing} broker(s), not {brokers}. Use another directory.")
        names = ["PLAINTEXT", "CONTROLLER", *(["SASL_SSL", "SSL"] if security else []), *relayed]
        count = (len(names) + len(relayed)) * brokers
        ports = iter(free_ports(count) if port is None else range(port, port + count))
        self._listeners = [{name: next(ports) for name in names} for _ in range(brokers)]
        self._advertised = [each | {name: next(ports) for name in relayed} for each in self._listeners]
        self._format_options = [] if security is None else _scram_users(security)
        shared = self._shared_properties() | (_security_properties(security) if security else {})
        self.brokers = [
            Broker(
                folder.resolve() / f"broker-{node}",
                listeners["PLAINTEXT"],
                {**shared, **_node_properties(node, listeners, self._advertised[node - 1]), **(properties or {})},
                jvm,
            )
            for node, listeners in enumerate(self._listeners, 1)
        ]
        self.bootstrap = self.servers("PLAINTEXT")

    def servers(self, protocol: str) -> str:
        """The bootstrap servers for PLAINTEXT, a relayed listener or, with `security`, SASL_SSL or SSL."""
        return ",".join(f"{HOST}:{listeners[protocol]}" for listeners in self._advertised)

    def to_relay(self, name: str) -> dict[int, int]:
        """For each broker, the port that this listener advertises and the one that it is on."""
        return {told[name]: real[name] for told, real in zip(self._advertised, self._listeners, strict=True)}

    def start(self) -> None:
        """Start every broker that is not running, and wait until all serve."""
        try:
            for broker in self.brokers:
                if not broker.running:
                    broker.launch(self._format_options)
            for broker in self.brokers:
                broker.wait(len(self.brokers))
        except BaseException:
            self.kill()
            raise

    def stop(self) -> None:
        with ThreadPoolExecutor(len(self.brokers)) as threads:  # together: the last one alone would wait for a quorum
            list(threads.map(Broker.stop, self.brokers))

    def kill(self) -> None:
        for broker in self.brokers:
            broker.kill()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _shared_properties(self) -> dict[str, object]:
        copies = min(3, len(self._listeners))
        protocols = {name: name if name.endswith("SSL") else "PLAINTEXT" for name in self._listeners[0]}
        voters = (f"{node}@{HOST}:{each['CONTROLLER']}" for node, each in enumerate(self._listeners, 1))
        return {
            "process.roles": "broker,controller",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": ",".join(voters),
            "listener.security.protocol.map": ",".join(f"{name}:{kind}" for name, kind in protocols.items()),
            "auto.create.topics.enable": "false",
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": copies,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.replication.factor": copies,
            "transaction.state.log.min.isr": max(1, copies - 1),
            "log.cleaner.dedupe.buffer.size": 8 << 20,
            "log.index.size.max.bytes": 1 << 20,
            "num.network.threads": 2,
            "num.io.threads": 4,
        }


def _node_properties(node: int, listeners: Mapping[str, int], advertised: Mapping[str, int]) -> dict[str, object]:
    real, told = (
        ",".join(f"{name}://{HOST}:{port}" for name, port in each.items()) for each in (listeners, advertised)
    )
    return {"node.id": node, "listeners": real, "advertised.listeners": told}


def _security_properties(security: Security) -> dict[str, object]:
    modules = "org.apache.kafka.common.security"
    plain = f'{modules}.plain.PlainLoginModule required user_{security.username}="{security.password}";'
    scram = f"{modules}.scram.ScramLoginModule required;"
    # Kafka's own validator for trials: it checks an unsigned JWT's subject and expiry.
    oauth = f'{modules}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";'
    return {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": security.keystore,
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": security.authority,
        "listener.name.ssl.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
        "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": oauth,
        "listener.name.sasl_ssl.plain.sasl.jaas.config": plain,
        "listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config": scram,
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": scram,
    }


def _scram_users(security: Security) -> list[str]:
    user = f"[name={security.username},password={security.password}]"
    return ["--add-scram", f"SCRAM-SHA-256={user}", "--add-scram", f"SCRAM-SHA-512={user}"]


@click.command()
@click.option("--data", type=click.Path(file_okay=False, path_type=Path), default=".data/kafka", show_default=True)
@click.option("--port", type=click.IntRange(1024, 65000), default=19092, show_default=True, help="The first port.")
@click.option("--brokers", type=click.Choice([1, 3]), default=1, show_default=True)
def main(data: Path, port: int, brokers: int) -> None:
    """Run Apache Kafka on loopback until Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt), LocalKafka(data, brokers=brokers, port=port) as kafka:
            click.echo(f"RUNBREAKER_KAFKA={kafka.bootstrap}")
            while any(broker.running for broker in kafka.brokers):
                time.sleep(1)
            raise SetupError(f"Kafka exited. See {kafka.brokers[0].log}")
    except SetupError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
