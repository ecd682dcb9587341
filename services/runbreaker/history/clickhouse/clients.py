"""Opens a clickhouse-connect client, on a server or on the in-process chDB engine, and names what can go wrong."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Final
from urllib.parse import urlsplit

import clickhouse_connect
from clickhouse_connect.driver.client import Client
from clickhouse_connect.driver.exceptions import Error, OperationalError, ProgrammingError, StreamFailureError

from runbreaker.history.settings import HistorySettings
from runbreaker.log.private import make_private_folder
from runbreaker.schemas.errors import SetupError

_CONNECT_SECONDS: Final = 3

# The engine shares its cores with the gateway and its queries are small, so threads and compiling would only cost.
_CHDB_SETTINGS: Final = {
    "max_threads": 1,
    "compile_expressions": 0,
    "compile_aggregate_expressions": 0,
    "compile_sort_description": 0,
    "input_format_parallel_parsing": 0,
    "output_format_parallel_formatting": 0,
}
_CHDB_OPTIONS: Final = {"config-file": str(Path(__file__).with_name("chdb.xml"))}


class HistoryUnavailableError(SetupError):
    """ClickHouse did not answer, or could not do what was asked. An insert may still have taken effect."""


class QueryError(HistoryUnavailableError):
    """ClickHouse answered with an error."""


class DirectoryInUseError(HistoryUnavailableError):
    """Another process has this chDB directory open."""


def connect(settings: HistorySettings, *, timeout: int = 300) -> Client:
    """timeout is the seconds for which a server may stay silent."""
    if settings.directory is not None:
        return _connect_chdb(settings.directory)
    dsn = urlsplit(settings.dsn)
    files = {
        "ca_cert": settings.clickhouse_ca_file,
        "client_cert": settings.clickhouse_cert_file,
        "client_cert_key": settings.clickhouse_key_file,
    }
    options: dict[str, Any] = {name: str(path) for name, path in files.items() if path}
    password = settings.clickhouse_password.get_secret_value() if settings.clickhouse_password else ""
    if settings.clickhouse_cert_file and (password or dsn.password):
        options["tls_mode"] = "strict"  # or else the driver would sign in by the certificate, and drop the password
    return clickhouse_connect.get_client(
        dsn=settings.dsn,
        interface=dsn.scheme,  # left to itself, the driver speaks TLS only on ports 443 and 8443
        password=password,
        autogenerate_session_id=False,
        connect_timeout=_CONNECT_SECONDS,
        send_receive_timeout=timeout,
        **options,
    )


def _connect_chdb(directory: Path) -> Client:
    if find_spec("chdb") is None:
        raise SetupError("A chdb:// DSN needs the chdb package. Install it, or give the DSN of a ClickHouse server.")
    if "?" in str(directory):  # chDB would take the rest for options, and use another directory
        raise SetupError(f"chDB cannot keep the history in {directory}: choose a path without a question mark.")
    make_private_folder(directory)
    try:
        return clickhouse_connect.get_client(
            interface="chdb", path=str(directory), settings=dict(_CHDB_SETTINGS), chdb_options=dict(_CHDB_OPTIONS)
        )
    except ProgrammingError as error:
        if "Cannot lock file" not in str(error):
            raise
        raise DirectoryInUseError(f"Another process is using the history in {directory}.") from None


@contextmanager
def plain_errors(settings: HistorySettings) -> Iterator[None]:
    """Turns the driver's many errors into ours."""
    try:
        yield
    except StreamFailureError as error:  # an OperationalError, though the query is at fault
        raise QueryError(str(error)) from error
    except (OperationalError, OSError) as error:
        raise HistoryUnavailableError(f"ClickHouse at {settings.address} is out of reach: {error}") from error
    except Error as error:
        raise QueryError(str(error)) from error
