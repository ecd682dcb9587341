"""`runbreaker export`."""

import click

from runbreaker.cli.api import Api
from runbreaker.cli.configuration.state import fetch
from runbreaker.cli.configuration.writing import write
from runbreaker.cli.settings import with_settings
from runbreaker.console.settings import ApiSettings


@click.command("export")
@with_settings(api=ApiSettings)
def command(api: ApiSettings) -> None:
    """Print the policy, prices, keys, caps and webhooks as YAML, with no secret.

    \b
    Example:
      runbreaker export > runbreaker.yaml
    """
    click.echo(write(fetch(Api(api))), nl=False)
