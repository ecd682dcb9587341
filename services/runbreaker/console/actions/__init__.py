"""All that a member can do, each with its validation and its role. The API's routes and the pages' forms call these."""

from collections.abc import Awaitable, Callable
from typing import Concatenate, Generic, ParamSpec, TypeVar

from runbreaker.console.context import Session
from runbreaker.schemas.fields import Role

P = ParamSpec("P")
V = TypeVar("V")


class Action(Generic[P, V]):
    def __init__(self, role: Role, function: Callable[Concatenate[Session, P], Awaitable[V]]) -> None:
        self.role = role
        self.function = function

    async def __call__(self, session: Session, /, *args: P.args, **kwargs: P.kwargs) -> V:
        session.require(self.role)
        return await self.function(session, *args, **kwargs)


def action(role: Role) -> Callable[[Callable[Concatenate[Session, P], Awaitable[V]]], Action[P, V]]:
    """Declare an action and the least role that may take it."""
    return lambda function: Action(role, function)
