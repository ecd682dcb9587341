"""Where `runs` and `spend` look: at a console if there is a token for one, and else in the account of `exec`."""

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Final

import click

from runbreaker.cli.remote.api import Api, Calls
from runbreaker.console.settings import ApiSettings
from runbreaker.exec.private import account_folder
from runbreaker.log.embedded.file import FILE_NAME
from runbreaker.schemas.errors import SetupError

data_option: Final = click.option(
    "--data", type=Path, metavar="DIR", help="Read this directory, and no console. With no token: exec's usual one."
)


def api_for(settings: ApiSettings, data: Path | None) -> AbstractContextManager[Calls]:
    if data is None and settings.model_fields_set & {"token", "console_url"}:
        return nullcontext(Api(settings))
    if not ((folder := data or account_folder(os.environ)) / FILE_NAME).is_file():
        advice = "Check --data." if data else "For a console's, set RUNBREAKER_TOKEN to a member's token."
        raise SetupError(f"`runbreaker exec` has kept no runs in {folder}. {advice}")
    from runbreaker.cli.remote.local import local_api

    return local_api(folder)
