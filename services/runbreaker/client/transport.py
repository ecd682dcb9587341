"""One JSON request to the edge, with retries, blocking or on asyncio. Each try has a connection of its own."""

import asyncio
import json
import ssl
import time
from dataclasses import dataclass
from functools import cache
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from io import BytesIO
from itertools import count
from typing import Any, Final
from urllib.parse import urlsplit

from runbreaker.client.errors import BudgetUnverifiable, InvalidRequest, error_field, refusal_in

_CONNECT_SECONDS: Final = 5.0
_RETRY_SECONDS: Final = 1.0  # the edge's Retry-After


@dataclass(frozen=True, slots=True, repr=False)  # the headers hold the key
class Request:
    method: str
    path: str
    headers: dict[str, str]
    body: dict[str, Any] | None


class _Received:
    """Stands in for a socket, so that http.client parses what asyncio read."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def makefile(self, mode: str) -> BytesIO:
        return BytesIO(self._data)


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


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
        self._secure = parts.scheme == "https"
        self._host = parts.hostname
        self._port = parts.port or (443 if self._secure else 80)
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
        headers, body = self._encode(request)
        connecting = min(_CONNECT_SECONDS, self.timeout)
        connection = (
            HTTPSConnection(self._host, self._port, timeout=connecting, context=_tls())
            if self._secure
            else HTTPConnection(self._host, self._port, timeout=connecting)
        )
        try:
            connection.connect()
            connection.sock.settimeout(self.timeout)
            connection.request(request.method, self._prefix + request.path, body, headers)
            return self._decode(connection.getresponse())
        except (OSError, HTTPException) as error:
            raise self._unreachable(error) from error
        finally:
            connection.close()

    async def _exchange_async(self, request: Request) -> Any:
        """Uses no thread: a few holds that wait would fill the thread pool, and could not be cancelled."""
        headers, body = self._encode(request)
        lines = [f"{request.method} {self._prefix}{request.path} HTTP/1.1", *map(": ".join, headers.items()), "", ""]
        try:
            async with asyncio.timeout(min(_CONNECT_SECONDS, self.timeout)):
                reader, writer = await asyncio.open_connection(
                    self._host, self._port, ssl=_tls() if self._secure else None
                )
            try:
                writer.write("\r\n".join(lines).encode() + body)
                async with asyncio.timeout(self.timeout):
                    response = HTTPResponse(_Received(await reader.read()))  # type: ignore[arg-type]
            finally:
                writer.close()
            response.begin()
            return self._decode(response)
        except (OSError, HTTPException) as error:
            raise self._unreachable(error) from error

    def _encode(self, request: Request) -> tuple[dict[str, str], bytes]:
        headers = request.headers | {"host": self._authority, "connection": "close"}
        if request.body is None:
            return headers, b""
        body = json.dumps(request.body).encode()
        return headers | {"content-type": "application/json", "content-length": str(len(body))}, body

    def _decode(self, response: HTTPResponse) -> Any:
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

    def _unreachable(self, error: Exception) -> BudgetUnverifiable:
        reason = str(error) or type(error).__name__
        return BudgetUnverifiable(f"No answer from the edge at {self._url}: {reason}", "budget_unverifiable")
