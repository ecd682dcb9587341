"""`runbreaker reconcile`."""

import os
import re
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Final

import click
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from runbreaker.cli.display import harmless, json_option, note, print_json, print_table
from runbreaker.cli.remote.api import Api
from runbreaker.cli.remote.bills.comparison import Finding, Row, compare
from runbreaker.cli.remote.bills.reports import FORMATS, Reports
from runbreaker.console.settings import ApiSettings
from runbreaker.edge.settings import ApiKey, BaseUrl
from runbreaker.runtime.settings import with_settings
from runbreaker.schemas.errors import SetupError
from runbreaker.schemas.money import DOLLAR, format_usd

MAX_DAYS: Final = 366
_DAY: Final = click.DateTime(["%Y-%m-%d"])
_FINDINGS: Final[dict[Finding, str]] = {
    "bypassed": "went round the gateway",
    "price_differs": "the price differs",
    "estimated": "receipts are estimates",
    "not_billed": "not on the bill",
    "differs": "went round the gateway, or the price differs",
}


class BillSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    openai_admin_key: ApiKey | None = Field(None, description="Reads OpenAI's reports. Unset, OPENAI_ADMIN_KEY does.")
    anthropic_admin_key: ApiKey | None = Field(
        None, description="Reads Anthropic's reports. Unset, ANTHROPIC_ADMIN_KEY does."
    )
    openai_base_url: BaseUrl | None = Field(None, description="OpenAI's address, if not https://api.openai.com/v1.")
    anthropic_base_url: BaseUrl | None = Field(
        None, description="Anthropic's address, if not https://api.anthropic.com."
    )


class _NotCompared(click.ClickException):
    exit_code = 2  # 1 means that the two differ


def _share(context: click.Context, option: click.Parameter, text: str) -> Decimal:
    if match := re.fullmatch(r"\s*([0-9]{1,9}(?:\.[0-9]{1,9})?|\.[0-9]{1,9})\s*(%?)\s*", text):
        share = Decimal(match[1]) / (100 if match[2] else 1)
        if match[2] or share < 1:
            return share
    raise click.BadParameter("must be a percentage such as 2%, or a share below 1 such as 0.02")


@click.command("reconcile")
@click.option("--provider", required=True, type=click.Choice(list(FORMATS)), help="Whose cost report to read.")
@click.option("--from", "first", required=True, type=_DAY, metavar="DAY", help="The first day in UTC: YYYY-MM-DD.")
@click.option("--to", "last", type=_DAY, metavar="DAY", help="The last day, included. Default: yesterday.")
@click.option(
    "--tolerance", default="1%", show_default=True, callback=_share, metavar="SHARE", help="Of the bill: 2% or 0.02."
)
@click.option(
    "--project",
    "--workspace",
    "scopes",
    multiple=True,
    metavar="ID",
    help="Only this OpenAI project or Anthropic workspace (`default` is one). May be repeated.",
)
@json_option
@with_settings(api=ApiSettings, bills=BillSettings)
def command(
    api: ApiSettings,
    bills: BillSettings,
    provider: str,
    first: datetime,
    last: datetime | None,
    tolerance: Decimal,
    scopes: tuple[str, ...],
    as_json: bool,
) -> None:
    """Compare a provider's cost report with the receipts, by day and model.

    It names spend that went round the gateway, and prices that differ. The exit status is 1 if the differences add up
    to more than the tolerance, and 2 if nothing could be compared.

    \b
    Example:
      OPENAI_ADMIN_KEY=sk-admin-... runbreaker reconcile --provider openai --from 2026-11-01 --to 2026-11-30
    """
    today = datetime.now(UTC).date()
    start, end = first.date(), min(last.date(), today) if last else today - timedelta(days=1)
    if start == today and last is None:
        raise click.UsageError("A provider's report lacks today, so there is nothing to compare yet. --to includes it.")
    if not 0 <= (end - start).days < MAX_DAYS:
        raise click.UsageError(f"--from must be on or before both --to and today, by less than {MAX_DAYS} days.")
    try:
        reports = Reports(FORMATS[provider], *_address_and_key(bills, provider), start, end, scopes)
        rows = _compared(reports, list(_receipts(Api(api), provider, start, end)))
    except (SetupError, click.ClickException) as error:
        raise _NotCompared(str(error)) from None

    billed, apart = sum(row.billed for row in rows), sum(abs(row.difference) for row in rows)
    within = apart <= tolerance * abs(billed) or not any(row.finding(tolerance) for row in rows)
    totals = {"billed": billed, "recorded": sum(row.recorded for row in rows), "difference": apart}
    if as_json:
        head = {"provider": provider, "from": str(start), "to": str(end), "within_tolerance": within}
        money = {f"{name}_usd": format_usd(amount) for name, amount in totals.items()}
        print_json(head | money | {"data": [_as_json(row, tolerance) for row in rows]})
    else:
        _print(rows, tolerance, totals, within)
    if end == today:
        note("Today is included, and a provider's report runs some hours behind.")
    if not within:
        raise SystemExit(1)


def _address_and_key(bills: BillSettings, provider: str) -> tuple[str, str]:
    """Where the provider's own SDK would look, unless runbreaker's settings say."""
    prefix = provider.upper()
    try:
        url = getattr(bills, f"{provider}_base_url") or TypeAdapter(BaseUrl).validate_python(
            os.environ.get(f"{prefix}_BASE_URL") or FORMATS[provider].base_url
        )
        key = getattr(bills, f"{provider}_admin_key") or TypeAdapter(ApiKey).validate_python(
            os.environ.get(f"{prefix}_ADMIN_KEY") or os.environ.get(f"{prefix}_ADMIN_API_KEY", "")
        )
    except ValidationError:
        raise SetupError(f"{prefix}_BASE_URL must be a URL, and {prefix}_ADMIN_KEY one line of ASCII.") from None
    if not key.get_secret_value():
        raise SetupError(f"The cost report takes an admin key. Set {prefix}_ADMIN_KEY.")
    return url, key.get_secret_value()


def _receipts(api: Api, provider: str, first: date, last: date) -> Iterator[Row]:
    query = {"group_by": "day,model", "timezone": "UTC", "from": first, "to": last}
    for row in api.call("GET", "/spend", query | {"provider": provider})["data"]:
        cost, estimated = (int(Decimal(row[name]) * DOLLAR) for name in ("cost_usd", "estimated_usd"))
        day, tokens = date.fromisoformat(row["group"]), row["input_tokens"] + row["output_tokens"]
        yield Row(day, row["subgroup"] or "", recorded=cost, estimated=estimated, recorded_tokens=tokens)
    unplaced = api.call("GET", "/spend", query | {"provider": "none"})["data"]
    if left_out := sum(Decimal(row["cost_usd"]) for row in unplaced if row["subgroup"]):
        note(f"${left_out:f} is left out: it is on receipts from before they named their provider.")


def _compared(reports: Reports, receipts: list[Row]) -> list[Row]:
    costs = reports.costs()
    try:
        usage = reports.usage()
    except SetupError as error:
        note(f"Without the usage report, not every difference can be explained. {error}")
        usage = []
    return compare(costs, usage, receipts)


def _as_json(row: Row, tolerance: Decimal) -> dict[str, object]:
    return {
        "day": str(row.day),
        "model": row.name,
        "billed_usd": format_usd(row.billed),
        "recorded_usd": format_usd(row.recorded),
        "difference_usd": format_usd(row.difference),
        "billed_tokens": row.billed_tokens,
        "recorded_tokens": row.recorded_tokens,
        "finding": row.finding(tolerance) or None,
    }


def _print(rows: list[Row], tolerance: Decimal, totals: dict[str, int], within: bool) -> None:
    def dollars(nanos: int) -> str:
        return f"{Decimal(nanos) / DOLLAR:z.6f}"

    if not rows:
        click.echo("Neither the bill nor the receipts have any spend on those days.")
        return
    money = ["BILLED $", "RECEIPTS $", "DIFFERENCE $"]
    lines = [
        [
            row.day,
            row.name,
            *map(dollars, (row.billed, row.recorded, row.difference)),
            _FINDINGS.get(row.finding(tolerance)),
        ]
        for row in rows
    ]
    print_table(["DAY", "MODEL", *money, "FINDING"], lines, right=money)
    billed, recorded, apart = map(dollars, totals.values())
    verdict = f"{'within' if within else 'above'} the tolerance of {(tolerance * 100).normalize():f}%"
    click.echo(f"\nBilled ${billed}, receipts ${recorded}. The differences add up to ${apart}, {verdict}.")
    for finding, words in _FINDINGS.items():
        if found := [row for row in rows if row.finding(tolerance) == finding]:
            names = harmless(", ".join(sorted({row.name or "other" for row in found})))
            click.echo(f"  ${dollars(sum(abs(row.difference) for row in found))} {words}: {names}")
