"""All that a member can do, each with its validation and its role. The API's routes and the pages' forms call these.

A module holds one subject's inputs, views and actions, and ends with the `ENDPOINTS` that serve them.
"""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

from aiohttp import web

from runbreaker.console.context import Session
from runbreaker.console.errors import history_away, invalid
from runbreaker.console.inputs import Input
from runbreaker.history.clickhouse.database import HistoryUnavailableError
from runbreaker.history.queries.paging import BadCursorError
from runbreaker.schemas.fields import Role

P = ParamSpec("P")
V = TypeVar("V")

logger = logging.getLogger(__name__)


class Action(Generic[P, V]):
    def __init__(self, role: Role, developer: bool, function: Callable[Concatenate[Session, P], Awaitable[V]]) -> None:
        self.role = role
        self.developer = developer
        self.function = function

    async def __call__(self, session: Session, /, *args: P.args, **kwargs: P.kwargs) -> V:
        session.require(self.role, self.developer)
        try:
            return await self.function(session, *args, **kwargs)
        except BadCursorError:
            raise invalid("cursor", "must be the `next_cursor` of an earlier page of this list") from None
        except HistoryUnavailableError as error:
            logger.warning("The history did not answer: %s", error)
            raise history_away() from None


def action(
    role: Role, *, developer: bool = False
) -> Callable[[Callable[Concatenate[Session, P], Awaitable[V]]], Action[P, V]]:
    """Declare an action and the least role that may take it.

    With `developer`, a Developer may take it too, and the action must keep them to what is their own.
    """
    return lambda function: Action(role, developer, function)


class Endpoint(NamedTuple):
    """The action is called with the path's names, and with `body` and `query` where the route has them.

    `file` is called with the query in the action's place, when its `format` is not `json`.
    """

    method: str
    path: str
    action: Action[..., Any]
    body: type[Input] | None = None
    query: type[Input] | None = None
    status: int = 200
    file: Action[..., web.Response] | None = None
