"""Where the history is kept: a ClickHouse server, or the same engine inside this process."""

from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from pydantic import BaseModel, ConfigDict, Field, FilePath, SecretStr, field_validator

from runbreaker.schemas.errors import SetupError

_FORMS = "must be http(s)://USER:PASSWORD@HOST:PORT, or chdb:///DIR with an absolute directory"


class HistorySettings(BaseModel):
    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    clickhouse: SecretStr | None = Field(
        default=None, description="ClickHouse, as http(s)://USER:PASSWORD@HOST:PORT, or chdb:///DIR for one console."
    )
    clickhouse_password: SecretStr | None = Field(
        default=None, description="The ClickHouse password, in place of one in the DSN."
    )
    clickhouse_ca_file: FilePath | None = Field(
        default=None, description="PEM certificates to trust for an https DSN, in place of the system's."
    )
    clickhouse_cert_file: FilePath | None = Field(default=None, description="A PEM client certificate for ClickHouse.")
    clickhouse_key_file: FilePath | None = Field(default=None, description="The PEM key of that client certificate.")

    @field_validator("clickhouse")
    @classmethod
    def _check_dsn(cls, dsn: SecretStr | None) -> SecretStr | None:
        if dsn is None:
            return None
        try:
            parts = urlsplit(dsn.get_secret_value())
            on_server = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:  # its message may quote the password
            raise ValueError(_FORMS) from None
        if not on_server and not (parts.scheme == "chdb" and not parts.netloc and parts.path.startswith("/")):
            raise ValueError(_FORMS)
        return dsn

    @classmethod
    def embedded(cls, data: Path) -> "HistorySettings":
        """The history of `runbreaker up --data DATA`."""
        return cls(clickhouse=SecretStr(f"chdb://{quote(str(data.resolve() / 'history'))}"))

    @property
    def dsn(self) -> str:
        if self.clickhouse is None:
            raise SetupError("ClickHouse is not set. Give --clickhouse or RUNBREAKER_CLICKHOUSE.")
        return self.clickhouse.get_secret_value()

    @property
    def directory(self) -> Path | None:
        """The directory of a chdb DSN; None for a server."""
        parts = urlsplit(self.dsn)
        return Path(unquote(parts.path)) if parts.scheme == "chdb" else None

    @property
    def address(self) -> str:
        """The DSN without its account and options, fit for a log."""
        parts = urlsplit(self.dsn)
        return str(self.directory or f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}")
