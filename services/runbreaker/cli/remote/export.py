"""`runbreaker export`."""

import click

from runbreaker.cli.remote.api import Api
from runbreaker.cli.remote.configuration.state import fetch
from runbreaker.cli.remote.configuration.writing import write
from runbreaker.console.settings import ApiSettings
from runbreaker.runtime.settings import with_settings


@click.command("export")
@with_settings(api=ApiSettings)
def command(api: ApiSettings) -> None:
    """Print the policy, prices, keys, caps and webhooks as YAML, with no secret.

    \b
    Example:
      runbreaker export > runbreaker.yaml
    """
    click.echo(write(fetch(Api(api))), nl=False)
