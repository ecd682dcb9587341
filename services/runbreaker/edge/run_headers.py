"""Reads the run headers. One that is wrong is refused, never dropped: a typo must not leave a run unbounded."""

import re
from collections.abc import Callable, Iterable
from typing import Any, Final, get_args

from runbreaker.edge import refusals
from runbreaker.edge.refusals import RefusalKind, quoted
from runbreaker.schemas.commands import RunTerms
from runbreaker.schemas.fields import MAX_TAG_NAME, MAX_TAG_VALUE, MAX_TAGS, MAX_TTL, MIN_RUN_TTL, Mode
from runbreaker.schemas.money import MAX_LIMIT, TooMuchError, parse_usd

RUN_ID: Final = re.compile(r"[!-~]{1,128}")
NO_RUN: Final = RunTerms()

_TTL: Final = re.compile(r"0*([0-9]{1,5})")
_MODES: Final = get_args(Mode)
# Control characters, and the surrogates that stand for bytes that were not UTF-8.
_NOT_TEXT: Final = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_RUN_PREFIXES: Final = ("x-recovea-run", "x-runbreaker-run", "x-runbreaker-tags")


def _run_id(text: str) -> str:
    if not RUN_ID.fullmatch(text):
        raise ValueError("must be 1 to 128 visible ASCII characters with no spaces, such as nightly-7")
    return text


def _budget(text: str) -> int:
    try:
        return parse_usd(text)
    except TooMuchError:
        return MAX_LIMIT  # too large a budget is lowered, not refused


def _ttl(text: str) -> int:
    match = _TTL.fullmatch(text)
    if match is None or not MIN_RUN_TTL <= int(match[1]) <= MAX_TTL:
        raise ValueError(f"must be whole seconds from {MIN_RUN_TTL} to {MAX_TTL}, such as 3600")
    return int(match[1])


def _mode(text: str) -> str:
    if text not in _MODES:
        raise ValueError("must be line, strict or loose")
    return text


def _tags(text: str) -> dict[str, str]:
    if _NOT_TEXT.search(text):
        raise ValueError("must be UTF-8 text with no control characters")
    tags: dict[str, str] = {}
    for pair in text.split(","):
        name, _, value = (part.strip() for part in pair.partition("="))
        if not name or not value:
            raise ValueError("must be name=value pairs with commas between, such as team=search,customer=acme")
        if len(name) > MAX_TAG_NAME or len(value) > MAX_TAG_VALUE:
            raise ValueError(f"must have names of at most {MAX_TAG_NAME} characters and values of {MAX_TAG_VALUE}")
        if tags.setdefault(name, value) != value:
            raise ValueError(f"must give the tag {quoted(name)} one value")
        if len(tags) > MAX_TAGS:
            raise ValueError(f"must have at most {MAX_TAGS} tags")
    return tags


_HEADERS: Final[dict[str, tuple[str, Callable[[str], object], RefusalKind]]] = {
    "x-recovea-run-id": ("id", _run_id, refusals.INVALID_RUN_ID),
    "x-recovea-run-budget": ("budget", _budget, refusals.INVALID_RUN_BUDGET),
    "x-recovea-run-ttl": ("ttl", _ttl, refusals.INVALID_RUN_TTL),
    "x-runbreaker-run-mode": ("mode", _mode, refusals.INVALID_RUN_MODE),
    "x-runbreaker-run-parent": ("parent_id", _run_id, refusals.INVALID_RUN_PARENT),
    "x-runbreaker-tags": ("tags", _tags, refusals.INVALID_TAGS),
}


def read_run_headers(headers: Iterable[tuple[str, str]]) -> tuple[RunTerms, dict[str, str]]:
    """The run's terms and the call's tags, from headers whose names are in lower case."""
    values: dict[str, Any] = {}
    for name, text in headers:
        if name not in _HEADERS:
            if name.replace("_", "-").startswith(_RUN_PREFIXES):
                raise refusals.INVALID_RUN_HEADER(name=quoted(name), known=", ".join(_HEADERS))
            continue
        field, parse, refusal = _HEADERS[name]
        try:
            value = parse(text.strip(" \t"))
        except ValueError as error:
            raise refusal(problem=f"{name} {error}, but was {quoted(text) if text else 'empty'}.") from None
        if values.setdefault(field, value) != value:
            raise refusal(problem=f"{name} was sent twice with different values. Send it once.")
    tags: dict[str, str] = values.pop("tags", {})
    if not values:
        return NO_RUN, tags
    if "id" not in values:
        sent = next(name for name, (field, _, _) in _HEADERS.items() if field in values)
        raise refusals.INVALID_RUN_ID(
            problem=f"{sent} was sent without x-recovea-run-id, so it would bind nothing. Name the run too."
        )
    return RunTerms(**values), tags
