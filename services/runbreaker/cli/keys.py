"""`runbreaker keys`: list, make and revoke callers' keys."""

import click

from runbreaker.cli.api import Api
from runbreaker.cli.display import harmless, json_option, moment, note, print_fields, print_json, print_table
from runbreaker.cli.settings import with_settings
from runbreaker.console.settings import ApiSettings


@click.group("keys")
def command() -> None:
    """List, make and revoke the keys that callers give to the edge."""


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
                    "revoked" if key["revoked_at"] else "active",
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
@json_option
@with_settings(api=ApiSettings)
def create(api: ApiSettings, name: str, tags: tuple[str, ...], require_run: bool, as_json: bool) -> None:
    """Make a key called NAME, and show its secret this once."""
    if any("=" not in tag for tag in tags):
        raise click.BadParameter("must be NAME=VALUE, such as team=search", param_hint="--tag")
    body = {"name": name, "tags": dict(tag.split("=", 1) for tag in tags), "require_run": require_run}
    key = Api(api).call("POST", "/keys", body=body)
    if as_json:
        print_json(key)
    else:
        print_fields({field: key[field] for field in ("id", "name", "secret")})
        note("Keep the secret now: only its hash is stored.")


@command.command()
@click.argument("key_id", metavar="ID")
@json_option
@with_settings(api=ApiSettings)
def revoke(api: ApiSettings, key_id: str, as_json: bool) -> None:
    """Revoke the key with this ID for good."""
    if key_id.startswith("rbk_"):
        raise click.BadParameter("is a key's secret; `runbreaker keys list` shows its id", param_hint="ID")
    key = Api(api).call("DELETE", "/keys/-", {"key_id": key_id})
    if as_json:
        print_json(key)
    else:
        click.echo(harmless(f"Revoked {key['id']} ({key['name']})."))
