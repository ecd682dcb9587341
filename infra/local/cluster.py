"""`make cluster`: a real Kafka, `migrate`, and the three roles on this machine, until Ctrl-C.

RUNBREAKER_* variables, such as provider keys and ports, pass through to the roles.
"""

import asyncio
import os
import secrets
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import click

from infra.local.kafka import SYNC_EVERY_RECORD, LocalKafka, free_ports
from infra.local.roles import RUNBREAKER, Role, environment
from runbreaker.console.auth.credentials import new_token
from runbreaker.log.kafka.log import KafkaLog
from runbreaker.log.kafka.settings import KafkaSettings
from runbreaker.schemas.errors import SetupError
from runbreaker.schemas.fields import DEFAULT_ORG


@click.command()
@click.option("--data", type=click.Path(file_okay=False, path_type=Path), default=".data/cluster", show_default=True)
@click.option("--brokers", type=click.Choice([1, 3]), default=1, show_default=True)
@click.option("--ledgers", type=click.IntRange(1, 8), default=2, show_default=True, help="Ledger workers.")
@click.option("--kafka-port", type=click.IntRange(1024, 65000), default=9092, show_default=True)
@click.option("--edge-port", envvar="RUNBREAKER_EDGE_PORT", type=click.IntRange(1, 65535), default=8400)
@click.option("--console-port", envvar="RUNBREAKER_CONSOLE_PORT", type=click.IntRange(1, 65535), default=8401)
def main(data: Path, brokers: int, ledgers: int, kafka_port: int, edge_port: int, console_port: int) -> None:
    """Run runbreaker's three roles on a local Apache Kafka. Everything is kept in --data for the next start."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    data = data.resolve()
    try:
        with suppress(KeyboardInterrupt), ExitStack() as stack:
            _require_free(edge_port, "--edge-port")
            _require_free(console_port, "--console-port")
            click.echo("Starting Kafka...", err=True)
            synced = SYNC_EVERY_RECORD if brokers == 1 else {}
            kafka = stack.enter_context(LocalKafka(data / "kafka", brokers=brokers, port=kafka_port, properties=synced))
            shared = {
                "kafka": kafka.bootstrap,
                "clickhouse": os.environ.get("RUNBREAKER_CLICKHOUSE") or f"chdb://{data / 'history'}",
            }
            if subprocess.run([RUNBREAKER, "migrate"], env=environment(shared), check=False).returncode:
                raise SetupError("`runbreaker migrate` failed. Its log is above.")
            is_new = not asyncio.run(_has_default_organization(kafka.bootstrap))
            token = os.environ.get("RUNBREAKER_OWNER_TOKEN") or new_token()
            own = {"owner_token": token, "webhook_key": _webhook_key(data)}
            roles = [
                Role("ledger", port, shared | {"data": data / f"ledger-{number}"})
                for number, port in enumerate(free_ports(ledgers), 1)
            ]
            roles.append(Role("console", console_port, shared | own | {"data": data / "console"}))
            roles.append(Role("edge", edge_port, shared | {"data": data / "edge"}))
            if is_new:
                # Now, because the console may create the organization and the start still fail.
                click.echo(_token_line(token))
            for role in roles:
                stack.callback(role.stop)
                role.start()
            for role in roles:
                role.wait_until_ready()
            _announce(roles, kafka.bootstrap, data, token if is_new else None)
            _supervise(roles)
    except SetupError as error:
        raise click.ClickException(str(error)) from None


def _require_free(port: int, option: str) -> None:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise SetupError(f"Cannot listen on port {port}: {error.strerror}. Choose another with {option}.") from None


async def _has_default_organization(bootstrap: str) -> bool:
    prefix = os.environ.get("RUNBREAKER_TOPIC_PREFIX", KafkaSettings().topic_prefix)
    log = KafkaLog(KafkaSettings(kafka=bootstrap, topic_prefix=prefix))
    await log.start("launcher", 0, lambda *_: None)
    await log.stop()
    return DEFAULT_ORG in log.directory.orgs


def _webhook_key(data: Path) -> str:
    path = data / "webhook-key"
    if not path.exists():
        path.touch(mode=0o600)
        path.write_text(secrets.token_urlsafe(32))
    return os.environ.get("RUNBREAKER_WEBHOOK_KEY") or path.read_text()


def _token_line(token: str) -> str:
    shown = "as in RUNBREAKER_OWNER_TOKEN" if os.environ.get("RUNBREAKER_OWNER_TOKEN") else token
    return f"  Owner token  {shown}"


def _announce(roles: list[Role], bootstrap: str, data: Path, token: str | None) -> None:
    lines = [f"  {role.command.title():<12} http://{role.host}:{role.port}  (pid {role.pid})" for role in roles[::-1]]
    lines.append(f"  Kafka        {bootstrap}")
    if token is None:
        lines.append(f"  Owner token  as shown at the first start (to start afresh, delete {data})")
    else:
        lines.append(_token_line(token))
    click.echo("\n".join(["", "runbreaker is running on Kafka. Ctrl-C stops it.", *lines, ""]))


def _supervise(roles: list[Role]) -> None:
    """A ledger worker exits whenever it is in doubt, and counts on being started again."""
    while True:
        time.sleep(2)
        for role in roles:
            if not role.running:
                click.echo(f"The {role.command} on port {role.port} exited. Starting it again.", err=True)
                role.start()


if __name__ == "__main__":
    main()
