"""The console's API with no console: its actions run in this process, on a data directory that the user owns."""

import asyncio
import json
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from typing import Any, Final

from runbreaker.cli.remote.api import ApiError, Calls
from runbreaker.console.api.routes import ROUTES
from runbreaker.console.context import Context, Session
from runbreaker.console.errors import ConsoleError
from runbreaker.console.inputs import Form
from runbreaker.console.settings import ConsoleSettings
from runbreaker.log.embedded.shared import SharedLog
from runbreaker.log.link import LEDGER_TIMEOUT, Link
from runbreaker.runtime.without_server import current_history
from runbreaker.schemas.directory import MemberEntry
from runbreaker.schemas.errors import SetupError
from runbreaker.schemas.fields import DEFAULT_ORG

# Whoever can write the directory can already make themselves its Owner.
_OPERATOR: Final = MemberEntry(DEFAULT_ORG, "operator", "The operator", "owner", "")
_ROUTES: Final = {(route.method, route.path.replace("{run_id}", "-")): route for route in ROUTES}


class _Local(Calls):
    def __init__(self, runner: asyncio.Runner, session: Session) -> None:
        self._runner = runner
        self._session = session

    def call(self, method: str, path: str, query: Mapping[str, object] | None = None, body: object = None) -> Any:
        route = _ROUTES[method, path]
        asked = Form({name: str(value) for name, value in (query or {}).items() if value is not None})
        arguments: dict[str, object] = {"run_id": asked.pop("run_id")} if "{run_id}" in route.path else {}
        arguments |= ({"query": asked} if route.query else {}) | ({"body": body} if route.body else {})
        try:
            return json.loads(self._runner.run(route.action(self._session, **arguments)).model_dump_json())
        except ConsoleError as error:
            raise ApiError(error.message) from None


@contextmanager
def local_api(data: Path) -> Iterator[Calls]:
    """This process may be running the ledger for others meanwhile, so print nothing until the block has ended."""
    stack = AsyncExitStack()
    with asyncio.Runner() as runner:
        try:
            yield _Local(runner, runner.run(_open(stack, data)))
        finally:
            runner.run(stack.aclose())


async def _open(stack: AsyncExitStack, data: Path) -> Session:
    database = await stack.enter_async_context(current_history(data))
    link = Link(log := SharedLog(data, adopt=False))
    await link.start()
    stack.push_async_callback(link.stop, LEDGER_TIMEOUT)
    if DEFAULT_ORG not in link.directory.orgs:
        raise SetupError(f"The ledger in {data} is still empty.")
    return Session(Context(ConsoleSettings(), log, link, database), _OPERATOR)
