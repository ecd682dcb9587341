"""The edge and the ledger of one `runbreaker exec`, in a process of their own, with no history and no console.

It writes one line of JSON, with its URL and a key or else an error, and serves until its standard input is closed.
"""

import asyncio
import gc
import json
import os
import secrets
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Final

import click
from genai_prices.data_snapshot import get_snapshot

from runbreaker.edge.server import Edge
from runbreaker.edge.settings import EdgeSettings, NamedUpstream
from runbreaker.log.embedded.host import Host
from runbreaker.log.embedded.remote import is_running
from runbreaker.log.link import Link
from runbreaker.log.unclaimed import UNCLAIMED_OWNER, is_claimed
from runbreaker.metering.pricing.listing import provider_at
from runbreaker.runtime.logs import set_up_logging
from runbreaker.runtime.serving import serve, until, url_of
from runbreaker.runtime.settings import LogSettings, with_settings
from runbreaker.schemas.commands import Change, CreateKey, CreateOrg, RotateKey, SetPolicy
from runbreaker.schemas.directory import KeyEntry, hash_secret
from runbreaker.schemas.errors import NewerSchemaError, SetupError
from runbreaker.schemas.fields import DEFAULT_ORG
from runbreaker.schemas.money import MAX_LIMIT, TooMuchError, parse_usd
from runbreaker.schemas.policy import Policy

_ACTOR: Final = "operator"
_KEY_PREFIX: Final = "key_exec"
_LOOPBACK: Final = "127.0.0.1"


@click.command()
@click.option("--data", type=Path)
@click.option("--budget", default="0")
@with_settings(edge=EdgeSettings, logs=LogSettings)
def command(edge: EdgeSettings, logs: LogSettings, data: Path | None, budget: str) -> None:
    async def run(stopping: asyncio.Event) -> None:
        async with AsyncExitStack() as stack:
            folder = data or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="runbreaker-exec-")))
            if is_running(folder):
                raise SetupError(
                    f"Another runbreaker is using {folder}, so nothing was started. If that is `runbreaker up`, set "
                    "RUNBREAKER_KEY to a key of its own. If it is another exec, wait for it or choose another --data."
                )
            host = Host(folder)
            await host.start()
            stack.push_async_callback(host.stop)
            key = await _prepare(host, budget)
            upstreams = upstreams_of(edge)
            own = {"edge_port": 0, "drain_seconds": 1, "upstreams": upstreams}
            gateway = Edge(edge.model_copy(update=own), host.log())
            await gateway.start(_LOOPBACK)
            stack.push_async_callback(gateway.stop)
            _reply(url=url_of(_LOOPBACK, gateway.port), key=key, upstreams=list(upstreams))
            gc.freeze()
            gc.enable()
            await asyncio.get_running_loop().connect_read_pipe(lambda: _Parent(stopping), sys.stdin)
            await until(stopping, host.failure)

    set_up_logging(logs)
    serve(run)


def upstreams_of(edge: EdgeSettings) -> dict[str, NamedUpstream]:
    """OpenAI's base URL may lead to a service with prices of its own, such as OpenRouter, which then needs a name."""
    service = {name: getattr(edge, f"openai_{name}") for name in ("base_url", "api_key")}
    if provider_at(get_snapshot(), service["base_url"] or "") in ("", "openai"):
        return edge.upstreams
    return {"openai": NamedUpstream.model_validate(service)} | edge.upstreams


class _Parent(asyncio.Protocol):
    def __init__(self, gone: asyncio.Event) -> None:
        self._gone = gone

    def connection_lost(self, exc: Exception | None) -> None:
        self._gone.set()


async def _prepare(host: Host, budget: str) -> str:
    """Returns a key's secret. One key serves every exec on a directory, with a new secret each time."""
    link = Link(host.log())
    await link.start()

    async def change(command: Change) -> None:
        if (done := await link.change(command)).error:
            raise SetupError(f"The private ledger refused its set-up: {done.message}")

    try:
        if DEFAULT_ORG not in host.directory.orgs:
            await change(CreateOrg(org_id=DEFAULT_ORG, actor=_ACTOR, name=DEFAULT_ORG, owner=UNCLAIMED_OWNER))
        org = host.directory.orgs[DEFAULT_ORG]
        if not is_claimed(host.directory):  # after that, the policy is its Owner's
            present = org.entry.policy
            threshold = max(present.self_declare_threshold, _nano_dollars(budget))
            if (present.unpriced_models, present.self_declare_threshold) != ("nearest", threshold):
                policy = Policy(unpriced_models="nearest", self_declare_threshold=threshold)
                fields = ["unpriced_models", "self_declare_threshold"]
                await change(SetPolicy(org_id=DEFAULT_ORG, actor=_ACTOR, policy=policy, fields=fields))
        secret = f"rbk_{secrets.token_hex(24)}"
        digest, hint = hash_secret(secret), secret[-4:]
        ours = (key.id for key in org.keys.values() if key.id.startswith(_KEY_PREFIX) and not key.revoked_at)
        if key_id := next(ours, None):
            await change(
                RotateKey(org_id=DEFAULT_ORG, actor=_ACTOR, key_id=key_id, secret_hash=digest, hint=hint, grace=0)
            )
        else:
            key = KeyEntry(DEFAULT_ORG, _KEY_PREFIX + secrets.token_hex(6), "exec", digest, hint)
            await change(CreateKey(org_id=DEFAULT_ORG, actor=_ACTOR, key=key))
        return secret
    finally:
        await link.stop()


def _nano_dollars(budget: str) -> int:
    try:
        return parse_usd(budget)
    except TooMuchError:
        return MAX_LIMIT


def _reply(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def main() -> None:
    os.environ.setdefault("RUNBREAKER_LOG_LEVEL", "error")  # the terminal is the command's
    try:
        command(standalone_mode=False)
    except (click.ClickException, SetupError, NewerSchemaError) as error:
        _reply(error=" ".join(str(error).split()))
