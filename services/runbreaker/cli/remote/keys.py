"""`runbreaker keys`: list, make, rotate and revoke callers' keys."""

from datetime import UTC, datetime
from typing import Any, Final, get_args

import click

from runbreaker.cli.display import harmless, json_option, moment, note, print_fields, print_json, print_table
from runbreaker.cli.remote.api import Api
from runbreaker.console.settings import ApiSettings
from runbreaker.runtime.settings import with_settings
from runbreaker.schemas.fields import AtLine, HoldSize, Mode, OnLoop

_RUN_TERMS: Final = ("from", "budget_usd", "ttl_seconds", "mode", "holds", "on_loop", "max_calls", "at_line")


def _an_id(context: click.Context, parameter: click.Parameter, text: str) -> str:
    if text.startswith("rbk_"):
        raise click.BadParameter("is a key's secret; `runbreaker keys list` shows its id", param_hint="ID")
    return text


@click.group("keys")
def command() -> None:
    """List, make, rotate and revoke the keys that callers give to the edge."""


@command.command("list")
@json_option
@with_settings(api=ApiSettings)
def list_keys(api: ApiSettings, as_json: bool) -> None:
    """List the organization's keys, oldest first."""
    keys = Api(api).rows("/keys")
    if as_json:
        print_json(keys)
    elif not keys:
        note("No keys yet. Make one with `runbreaker keys create NAME`.")
    else:
        print_table(
            ["ID", "NAME", "STATE", "ENDS IN", "REQUIRES RUN", "CREATED", "TAGS"],
            (
                [
                    key["id"],
                    key["name"],
                    _state(key),
                    key["hint"],
                    "yes" if key["require_run"] else "no",
                    moment(key["created_at"]),
                    key["tags"],
                ]
                for key in keys
            ),
        )


@command.command()
@click.argument("name")
@click.option("--tag", "tags", multiple=True, metavar="NAME=VALUE", help="Tag every receipt of this key. Repeatable.")
@click.option("--require-run", is_flag=True, help="Refuse calls that name no run.")
@click.option(
    "--require-tag", "require_tags", multiple=True, metavar="NAME", help="Refuse calls without this tag. Repeatable."
)
@click.option(
    "--model", "models", multiple=True, metavar="PATTERN", help="Allow only such models, as gpt-5*. Repeatable."
)
@click.option("--expires-at", metavar="TIME", help="When the key stops working: a day, in UTC, or an RFC 3339 time.")
@click.option("--runs-from", "from", metavar="session|trace|header:NAME", help="Make a run for each of these.")
@click.option("--budget", "budget_usd", metavar="DOLLARS", help="Each such run's budget. Default: the policy's.")
@click.option("--ttl", "ttl_seconds", type=int, metavar="SECONDS", help="Each such run's time limit. Default: none.")
@click.option("--mode", type=click.Choice(get_args(Mode)), help="Each such run's mode. Default: the policy's.")
@click.option("--holds", type=click.Choice(get_args(HoldSize)), help="The size of its holds. Default: watched.")
@click.option("--on-loop", type=click.Choice(get_args(OnLoop)), help="What a loop does, if stricter than the policy.")
@click.option("--max-calls", type=int, help="Trip each such run after this many calls.")
@click.option("--at-line", type=click.Choice(get_args(AtLine)), help="What it does at its budget. Default: trip.")
@json_option
@with_settings(api=ApiSettings)
def create(api: ApiSettings, tags: tuple[str, ...], as_json: bool, **fields: Any) -> None:
    """Make a key called NAME, and show its secret this once."""
    if any("=" not in tag for tag in tags):
        raise click.BadParameter("must be NAME=VALUE, such as team=search", param_hint="--tag")
    runs = {name: value for name in _RUN_TERMS if (value := fields.pop(name)) is not None}
    if runs and "from" not in runs:
        raise click.UsageError("The terms of a run need --runs-from, which says what a run is.")
    body = fields | {"tags": dict(tag.split("=", 1) for tag in tags), "runs": runs or None}
    given = {name: value for name, value in body.items() if value not in (None, ())}
    _show_secret(Api(api).call("POST", "/keys", body=given), as_json)


@command.command()
@click.argument("key_id", metavar="ID", callback=_an_id)
@click.option(
    "--grace", type=int, default=0, metavar="SECONDS", help="How long the present secret still works. Default: 0."
)
@json_option
@with_settings(api=ApiSettings)
def rotate(api: ApiSettings, key_id: str, grace: int, as_json: bool) -> None:
    """Give the key with this ID a new secret, and show it this once."""
    _show_secret(Api(api).call("POST", "/keys/-/rotate", {"key_id": key_id}, {"grace_seconds": grace}), as_json)


@command.command()
@click.argument("key_id", metavar="ID", callback=_an_id)
@json_option
@with_settings(api=ApiSettings)
def revoke(api: ApiSettings, key_id: str, as_json: bool) -> None:
    """Revoke the key with this ID for good."""
    key = Api(api).call("DELETE", "/keys/-", {"key_id": key_id})
    if as_json:
        print_json(key)
    else:
        click.echo(harmless(f"Revoked {key['id']} ({key['name']})."))


def _state(key: dict[str, Any]) -> str:
    if key["revoked_at"]:
        return "revoked"
    expired = key["expires_at"] and datetime.fromisoformat(key["expires_at"]) <= datetime.now(UTC)
    return "expired" if expired else "active"


def _show_secret(key: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(key)
    else:
        print_fields({field: key[field] for field in ("id", "name", "secret")})
        note("Keep the secret now: only its hash is stored.")
