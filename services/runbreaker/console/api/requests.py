"""Reads the token, the path, the query and the body of an API request, within the stated limits."""

import asyncio
import json
from typing import Any, Final

from aiohttp import web

from runbreaker.console.context import Context, Session
from runbreaker.console.errors import ConsoleError, invalid
from runbreaker.console.inputs import Form

MAX_BODY_BYTES: Final = 256 * 1024
MAX_DEPTH: Final = 8
BODY_SECONDS: Final = 10


async def session_of(context: Context, request: web.Request) -> Session:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not token.strip():
        raise ConsoleError(401, "invalid_token", "Send a member's token in the header `Authorization: Bearer TOKEN`.")
    return await context.sign_in(request, token.strip())


def path_and_query(request: web.Request) -> tuple[dict[str, str], Form]:
    """Clients resolve `.` and `..` in a path, even when escaped. So `-` in a path takes the query's value instead."""
    query = Form()
    for name, value in request.query.items():
        if query.setdefault(name, value) != value:
            raise invalid(name[:80], "is given twice, with different values")
    path = {name: query.pop(name, "-") if value == "-" else value for name, value in request.match_info.items()}
    for name, value in path.items():
        if not value:
            raise invalid(name, "must not be empty")
    return path, query


async def body_of(request: web.Request) -> dict[str, Any]:
    """The JSON object sent, whatever its Content-Type says. No body is an empty object."""
    raw = await _read(request)
    try:
        body = json.loads(raw.decode("utf-8-sig"), object_pairs_hook=_no_repeats) if raw.strip() else {}
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise _bad_body(f"The body is not JSON in UTF-8: {error}.") from None
    if not isinstance(body, dict):
        raise _bad_body("The body must be a JSON object.")
    _check_depth(body, 1)
    return body


async def _read(request: web.Request) -> bytes:
    too_large = ConsoleError(413, "body_too_large", f"The body may be at most {MAX_BODY_BYTES // 1024} KiB.")
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(BODY_SECONDS):
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except TimeoutError:
        raise ConsoleError(408, "body_too_slow", f"The body must arrive within {BODY_SECONDS} seconds.") from None
    except (web.RequestPayloadError, ConnectionError):
        raise _bad_body("The body was cut off, or does not match its Content-Encoding.") from None


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        name.encode()  # a lone surrogate could not be quoted in an error
        if name in fields:
            raise invalid(name[:80], "is given twice")
        fields[name] = value
    return fields


def _check_depth(value: object, depth: int) -> None:
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise _too_deep()
        for inner in value.values() if isinstance(value, dict) else value:
            _check_depth(inner, depth + 1)


def _too_deep() -> ConsoleError:
    return _bad_body(f"The body may be nested at most {MAX_DEPTH} levels deep.")


def _bad_body(message: str) -> ConsoleError:
    return ConsoleError(400, "invalid_body", message)
