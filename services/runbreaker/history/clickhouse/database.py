"""An async client of ClickHouse. Rows travel as JSON lines, which msgspec and the engine both handle outside Python."""

from collections.abc import Mapping, Sequence
from typing import Any, Final, TypeVar

import msgspec

from runbreaker.history.clickhouse.clients import HistoryUnavailableError, QueryError
from runbreaker.history.clickhouse.engine import Engine, LocalEngine
from runbreaker.history.settings import HistorySettings

__all__ = ["Database", "HistoryUnavailableError", "QueryError"]

T = TypeVar("T")
Parameters = Mapping[str, Any]

_ENCODER: Final = msgspec.json.Encoder()


def _decoder(row: type[T]) -> msgspec.json.Decoder[T]:
    return msgspec.json.Decoder(row, strict=False)  # some servers quote 64-bit integers


def _bound(parameters: Parameters | None) -> Parameters:
    return {name: _encodable(value) for name, value in (parameters or {}).items()}


def _encodable(value: object) -> object:
    """A URL can carry a lone surrogate. No stored text has one, so it need only fail to match."""
    if isinstance(value, str):
        return value.encode(errors="surrogatepass").decode(errors="replace")
    return [_encodable(each) for each in value] if isinstance(value, list) else value


class Database:
    """Connects at first use. Every method raises HistoryUnavailableError while ClickHouse is away.

    Parameters are bound by the engine, as in `WHERE id = {id:String}`, so that users' text never becomes SQL.
    """

    def __init__(self, settings: HistorySettings, engine: Engine | None = None) -> None:
        self.settings = settings
        self.address = settings.address
        self.directory = settings.directory
        self.engine = engine or LocalEngine(settings)

    async def rows(self, row: type[T], sql: str, parameters: Parameters | None = None) -> list[T]:
        """A query's rows, as structs whose fields are its columns."""
        return _decoder(row).decode_lines(await self.engine.read(sql, "JSONEachRow", _bound(parameters)))

    async def tuples(self, row: type[T], sql: str, parameters: Parameters | None = None) -> list[T]:
        """A query's rows, as tuples."""
        return _decoder(row).decode_lines(await self.engine.read(sql, "JSONCompactEachRow", _bound(parameters)))

    async def value(self, kind: type[T], sql: str, parameters: Parameters | None = None) -> T:
        """The one value of a query that has one row and one column."""
        [[value]] = await self.tuples(list[Any], sql, parameters)
        return msgspec.convert(value, kind, strict=False)

    async def insert(self, table: str, rows: Sequence[object]) -> None:
        """Returns once the rows are stored. Their fields are the table's columns."""
        if rows:
            await self.engine.insert(table, _ENCODER.encode_lines(rows))

    async def command(self, sql: str, parameters: Parameters | None = None) -> None:
        await self.engine.command(sql, parameters or {})

    async def close(self) -> None:
        await self.engine.close()
