import asyncio
from inspect import iscoroutine

import pytest

from runbreaker.client import AsyncRun, Run


@pytest.fixture
def deployment(embedded):
    """The client speaks only to an edge, so one kind of deployment will do."""
    return embedded


class Blocking:
    """An AsyncRun, or anything it returns, driven from blocking code: so one test serves both kinds of run."""

    def __init__(self, target, runner):
        self._target, self._runner = target, runner

    def __getattr__(self, name):
        found = getattr(self._target, name)
        return (lambda *args, **kwargs: self._result(found(*args, **kwargs))) if callable(found) else found

    def __enter__(self):
        return self._result(self._target.__aenter__())

    def __exit__(self, *error):
        return self._result(self._target.__aexit__(*error))

    def _result(self, value):
        value = self._runner.run(value) if iscoroutine(value) else value
        is_async = hasattr(value, "__aenter__") or hasattr(value, "settle")
        return Blocking(value, self._runner) if is_async else value


@pytest.fixture(params=["sync", "async"])
def new_run(request, org):
    with asyncio.Runner() as runner:

        def make(*args, **terms):
            terms = {"url": org.edges[0], "key": org.key} | terms
            return Run(*args, **terms) if request.param == "sync" else Blocking(AsyncRun(*args, **terms), runner)

        yield make
