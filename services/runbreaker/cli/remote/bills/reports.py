"""OpenAI's and Anthropic's cost and usage reports. Both are pages of UTC days, and need an admin key."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from http.client import HTTPException
from typing import Any, Final, NamedTuple, TypeVar
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import HTTPRedirectHandler, Request, build_opener

from runbreaker.schemas.errors import SetupError
from runbreaker.schemas.money import DOLLAR

Query = Sequence[tuple[str, object]]
Item = TypeVar("Item")

_PAGE_DAYS: Final = 31
_MAX_PAGES: Final = 400
_MAX_PAGE_BYTES: Final = 64 * 1024**2
_TIMEOUT_SECONDS: Final = 120
_LINE_ITEM: Final = re.compile(r"(?:.*\| )?([^\s,|]+)(?:,.*)?")  # such as "batch api | gpt-4o-2024-08-06, input"


class Cost(NamedTuple):
    """In nano-dollars. If it is not for a model's tokens, `name` describes it, as in "web search"."""

    name: str
    is_model: bool
    cost: int


class Usage(NamedTuple):
    model: str
    tokens: int


@dataclass(frozen=True)
class Format:
    title: str
    base_url: str
    headers: Callable[[str], Mapping[str, str]]
    period: Callable[[datetime, datetime], Query]
    day: Callable[[Any], date]
    scope: str
    cost_path: str
    cost_group: str
    cost: Callable[[Any], Cost]
    usage_path: str
    usage: Callable[[Any], Usage]


def _nano_dollars(amount: Any, currency: str | None, unit: int) -> int:
    if (currency or "usd").lower() != "usd":
        raise SetupError(f"The cost report is in {currency!r}, and receipts are in dollars.")
    return round(Decimal(amount or 0) * unit)


def _openai_cost(result: Any) -> Cost:
    amount, line = result.get("amount") or {}, result.get("line_item") or ""
    model = result.get("model") or ((match := _LINE_ITEM.fullmatch(line)) and match[1])
    return Cost(str(model or line), bool(model), _nano_dollars(amount.get("value"), amount.get("currency"), DOLLAR))


def _anthropic_cost(result: Any) -> Cost:
    cost = _nano_dollars(result["amount"], result.get("currency"), DOLLAR // 100)  # it is in cents
    return Cost(str(result.get("model") or result.get("description") or ""), bool(result.get("model")), cost)


def _anthropic_usage(result: Any) -> Usage:
    counts = [result.get(f"{kind}_tokens") for kind in ("uncached_input", "cache_read_input", "output")]
    written = (result.get("cache_creation") or {}).values()
    return Usage(str(result.get("model")), sum(int(count or 0) for count in (*counts, *written)))


FORMATS: Final = {
    "openai": Format(
        title="OpenAI",
        base_url="https://api.openai.com/v1",
        headers=lambda key: {"Authorization": f"Bearer {key}"},
        period=lambda start, end: [("start_time", int(start.timestamp())), ("end_time", int(end.timestamp()))],
        day=lambda bucket: datetime.fromtimestamp(int(bucket["start_time"]), UTC).date(),
        scope="project",
        cost_path="/organization/costs",
        cost_group="line_item",
        cost=_openai_cost,
        usage_path="/organization/usage/completions",
        usage=lambda result: Usage(str(result.get("model")), int(result["input_tokens"] + result["output_tokens"])),
    ),
    "anthropic": Format(
        title="Anthropic",
        base_url="https://api.anthropic.com",
        headers=lambda key: {"x-api-key": key, "anthropic-version": "2023-06-01"},
        period=lambda start, end: [("starting_at", f"{start:%FT%TZ}"), ("ending_at", f"{end:%FT%TZ}")],
        day=lambda bucket: datetime.fromisoformat(bucket["starting_at"]).date(),
        scope="workspace",
        cost_path="/v1/organizations/cost_report",
        cost_group="description",
        cost=_anthropic_cost,
        usage_path="/v1/organizations/usage_report/messages",
        usage=_anthropic_usage,
    ),
}


class _NoRedirects(HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        """It would take the admin key elsewhere."""


@dataclass(frozen=True, repr=False)
class Reports:
    """From `first` to `last`, both included. `scopes` are the ids of projects or workspaces; none means all."""

    format: Format
    base_url: str
    key: str
    first: date
    last: date
    scopes: Sequence[str]

    def costs(self) -> list[tuple[date, Cost]]:
        return self._read(self.format.cost_path, self.format.cost_group, self.format.cost)

    def usage(self) -> list[tuple[date, Usage]]:
        return self._read(self.format.usage_path, "model", self.format.usage)

    def _read(self, path: str, group: str, item: Callable[[Any], Item]) -> list[tuple[date, Item]]:
        url, scope = self.base_url + path, f"{self.format.scope}_id"
        start, end = (datetime.combine(day, time(), UTC) for day in (self.first, self.last + timedelta(days=1)))
        query = [*self.format.period(start, end), ("bucket_width", "1d"), ("limit", _PAGE_DAYS)]
        query += [("group_by[]", name) for name in ([group, scope] if self.scopes else [group])]
        try:
            return [
                (day, item(result))
                for bucket in self._buckets(url, query)
                if self.first <= (day := self.format.day(bucket)) <= self.last
                for result in bucket["results"]
                if not self.scopes or (result.get(scope) or "default") in self.scopes
            ]
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise SetupError(f"{url} did not answer with a report in {self.format.title}'s form.") from None

    def _buckets(self, url: str, query: Query) -> Iterator[Any]:
        cursor: Query = []
        for _ in range(_MAX_PAGES):
            page = self._get(url, [*query, *cursor])
            yield from page["data"]
            if not page.get("has_more"):
                return
            cursor = [("page", page["next_page"])]
        raise SetupError(f"{url} had not ended after {_MAX_PAGES} pages.")

    def _get(self, url: str, query: Query) -> Any:
        request = Request(f"{url}?{urlencode(query)}", headers=dict(self.format.headers(self.key)))
        try:
            with build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS) as response:
                return json.loads(response.read(_MAX_PAGE_BYTES), parse_float=Decimal)
        except HTTPError as error:  # its text is not shown, since it may quote the key
            advice = " It takes an admin key, not an ordinary one." if error.code in (401, 403) else ""
            raise SetupError(f"{url} answered {error.code}.{advice}") from None
        except (OSError, HTTPException) as error:
            raise SetupError(f"No answer from {url}: {getattr(error, 'reason', error)}.") from None
