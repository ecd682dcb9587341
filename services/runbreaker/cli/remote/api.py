"""The console's API as the commands call it. It follows no redirect with the token."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from itertools import islice
from typing import Any, Final
from urllib.parse import urlencode, urlsplit

import click

from runbreaker.cli.display import harmless
from runbreaker.console.settings import ApiSettings
from runbreaker.runtime.serving import url_of
from runbreaker.schemas.errors import SetupError

_TIMEOUT_SECONDS: Final = 45  # three of a stream's keep-alives
_PAGE: Final = 1000


class ApiError(click.ClickException):
    """A transient error is worth a retry."""

    def __init__(self, message: str, *, transient: bool = False) -> None:
        super().__init__(harmless(message))
        self.transient = transient


class Calls(ABC):
    """An id goes in the query, with `-` in its place in the path, so that no id needs care."""

    @abstractmethod
    def call(self, method: str, path: str, query: Mapping[str, object] | None = None, body: object = None) -> Any: ...

    def rows(self, path: str, query: Mapping[str, object] | None = None, most: int | None = None) -> list[Any]:
        """A list's rows, across its pages."""

        def each() -> Iterator[Any]:
            cursor = ""
            while cursor is not None:
                page = self.call("GET", path, {**(query or {}), "cursor": cursor, "limit": min(most or _PAGE, _PAGE)})
                yield from page["data"]
                cursor = page["next_cursor"]

        return list(islice(each(), most))


class Api(Calls):
    def __init__(self, settings: ApiSettings) -> None:
        if settings.token is None:
            raise SetupError("A member's token is needed. Set RUNBREAKER_TOKEN, or give --token-file.")
        self._url = settings.console_url or url_of(settings.host, settings.console_port)
        self._authorization = f"Bearer {settings.token.get_secret_value()}"

    def call(self, method: str, path: str, query: Mapping[str, object] | None = None, body: object = None) -> Any:
        with self.open(method, path, query, body) as response:
            try:
                return json.load(response)
            except ValueError:
                raise self._not_a_console(response) from None

    @contextmanager
    def open(
        self, method: str, path: str, query: Mapping[str, object] | None = None, body: object = None
    ) -> Iterator[HTTPResponse]:
        parts = urlsplit(self._url)
        connect = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        given = urlencode({name: value for name, value in (query or {}).items() if value is not None}, errors="replace")
        headers = {"Authorization": self._authorization, "Content-Type": "application/json"}
        try:
            with closing(connect(parts.netloc, timeout=_TIMEOUT_SECONDS)) as connection:
                payload = None if body is None else json.dumps(body)
                connection.request(method, f"{parts.path}/api/v1{path}?{given}", payload, headers)
                response = connection.getresponse()
                if response.status >= 300:
                    raise self._refusal(response)
                yield response
        except (OSError, HTTPException) as error:
            message = f"No answer from the console at {self._url}: {error}. Is it running, and is --console-url right?"
            raise ApiError(message, transient=True) from None

    def _refusal(self, response: HTTPResponse) -> ApiError:
        try:
            error = json.load(response)["error"]
            code, message = error["code"], error["message"]
        except (ValueError, LookupError, TypeError):
            return self._not_a_console(response)
        if "type" in error:  # the edge's refusals have the providers' shape
            return self._not_a_console(response)
        return ApiError(message, transient=response.status >= 500 or code == "too_many_subscribers")

    def _not_a_console(self, response: HTTPResponse) -> ApiError:
        message = f"{self._url} answered {response.status}, but not as runbreaker's console. Check --console-url."
        return ApiError(message, transient=response.status >= 500)
