"""One JSON request to the edge, with retries, blocking or on asyncio. Each try has a connection of its own."""

import asyncio
import json
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache
from http.client import HTTPException, HTTPResponse
from io import BytesIO
from itertools import count
from typing import Any, Final
from urllib.parse import urlsplit

from runbreaker.client.errors import BudgetUnverifiable, InvalidRequest, error_field, refusal_in

_CONNECT_SECONDS: Final = 5.0
_RETRY_SECONDS: Final = 1.0  # the edge's Retry-After
_tls: Final = cache(ssl.create_default_context)


@dataclass(frozen=True, slots=True, repr=False)  # the headers hold the key
class Request:
    method: str
    path: str
    headers: dict[str, str]
    body: dict[str, Any] | None


class _Received(BytesIO):
    """Stands in for a socket, so that http.client parses what asyncio read."""

    def makefile(self, mode: str) -> BytesIO:
        return self


class Endpoint:
    def __init__(self, url: str, timeout: float, retries: int) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
            raise ValueError("url must be the edge's address, such as http://127.0.0.1:8400")
        if parts.path.endswith("/v1"):
            raise ValueError(f"url must be the edge's address without /v1: {url.removesuffix('/v1')}")
        self.timeout = timeout
        self.retries = retries
        self._url = url
        self._tls = _tls() if parts.scheme == "https" else None
        self._address = parts.hostname, parts.port or (443 if self._tls else 80)
        self._authority = parts.netloc
        self._prefix = parts.path

    def send(self, request: Request) -> Any:
        attempts = count()
        while True:
            try:
                return self._exchange(request)
            except BudgetUnverifiable as error:
                if not self._worth_retrying(error, next(attempts)):
                    raise
            time.sleep(_RETRY_SECONDS)

    async def send_async(self, request: Request) -> Any:
        attempts = count()
        while True:
            try:
                return await self._exchange_async(request)
            except BudgetUnverifiable as error:
                if not self._worth_retrying(error, next(attempts)):
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    def _worth_retrying(self, error: BudgetUnverifiable, attempt: int) -> bool:
        return attempt < self.retries and error.code != "budget_busy"  # a busy call has already waited its longest

    def _exchange(self, request: Request) -> Any:
        with self._answering(), ExitStack() as stack:
            connection = stack.enter_context(
                socket.create_connection(self._address, min(_CONNECT_SECONDS, self.timeout))
            )
            if self._tls is not None:
                connection = stack.enter_context(self._tls.wrap_socket(connection, server_hostname=self._address[0]))
            connection.settimeout(self.timeout)
            connection.sendall(self._encode(request))
            return self._decode(stack.enter_context(HTTPResponse(connection)))

    async def _exchange_async(self, request: Request) -> Any:
        """Uses no thread: a few holds that wait would fill the thread pool, and could not be cancelled."""
        with self._answering():
            connecting = asyncio.open_connection(*self._address, ssl=self._tls)
            reader, writer = await asyncio.wait_for(connecting, min(_CONNECT_SECONDS, self.timeout))
            with closing(writer):
                writer.write(self._encode(request))
                received = _Received(await asyncio.wait_for(reader.read(), self.timeout))
            return self._decode(HTTPResponse(received))  # type: ignore[arg-type]

    def _encode(self, request: Request) -> bytes:
        body = b"" if request.body is None else json.dumps(request.body).encode()
        headers = request.headers | {"host": self._authority, "connection": "close"}
        if body:
            headers |= {"content-type": "application/json", "content-length": str(len(body))}
        lines = [f"{request.method} {self._prefix}{request.path} HTTP/1.1", *map(": ".join, headers.items()), "", ""]
        return "\r\n".join(lines).encode() + body

    def _decode(self, response: HTTPResponse) -> Any:
        response.begin()
        try:
            body = json.loads(response.read())
        except ValueError:
            body = None
        if 200 <= response.status < 300 and isinstance(body, dict):
            return body
        refusal = refusal_in(response.status, response.headers, body)
        if refusal is not None:
            raise refusal
        message = error_field(body, "message")
        if response.status >= 500 or response.status == 429:
            problem = f"{self._url} answered {response.status}. {message}".strip()
            raise BudgetUnverifiable(problem, "budget_unverifiable")
        fallback = f"{self._url} answered {response.status}, and not as a runbreaker edge does. Is that its address?"
        raise InvalidRequest(message or fallback, error_field(body, "code"))

    @contextmanager
    def _answering(self) -> Iterator[None]:
        try:
            yield
        except (OSError, HTTPException) as error:
            problem = f"No answer from the edge at {self._url}: {str(error) or type(error).__name__}"
            raise BudgetUnverifiable(problem, "budget_unverifiable") from error
