"""An async client of ClickHouse. Rows travel as JSON lines, which msgspec and the engine both handle outside Python."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Final, TypeVar

import msgspec

from runbreaker.history.clickhouse.clients import HistoryUnavailableError, QueryError
from runbreaker.history.clickhouse.engine import Engine, LocalEngine
from runbreaker.history.settings import HistorySettings

__all__ = ["Database", "HistoryUnavailableError", "QueryError"]

T = TypeVar("T")
Parameters = Mapping[str, Any]

_PARAMETER_BYTES: Final = 50_000  # the driver's escapes may double this
# Ends a query that must see every row stored so far. ClickHouse Cloud may otherwise ask a replica that lags.
UP_TO_DATE: Final = " SETTINGS select_sequential_consistency = 1"

_ENCODER: Final = msgspec.json.Encoder()


def _decoder(row: type[T]) -> msgspec.json.Decoder[T]:
    return msgspec.json.Decoder(row, strict=False)  # some servers quote 64-bit integers


def _bound(sql: str, parameters: Parameters | None) -> tuple[str, Parameters]:
    """The statement and its parameters. A long list is sent in parts, since a server limits each one to 128 KiB."""
    bound: dict[str, Any] = {}
    for name, value in (parameters or {}).items():
        if f"{{{name}:" not in sql:
            continue
        if not isinstance(value, list) or len(parts := _parts(value)) == 1:
            bound[name] = _encodable(value)
            continue
        named = {f"{name}_part{number}": _encodable(part) for number, part in enumerate(parts)}
        joined = ", ".join(rf"{{{each}:\1}}" for each in named)
        sql, bound = re.sub(rf"\{{{name}:([^}}]+)\}}", f"arrayConcat({joined})", sql), bound | named
    return sql, bound


def _parts(values: list[Any]) -> list[list[Any]]:
    if len(values) < 2 or len(ascii(values)) <= _PARAMETER_BYTES:
        return [values]
    return _parts(values[: len(values) // 2]) + _parts(values[len(values) // 2 :])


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
        return _decoder(row).decode_lines(await self._read(sql, "JSONEachRow", parameters))

    async def tuples(self, row: type[T], sql: str, parameters: Parameters | None = None) -> list[T]:
        """A query's rows, as tuples."""
        return _decoder(row).decode_lines(await self._read(sql, "JSONCompactEachRow", parameters))

    async def value(self, kind: type[T], sql: str, parameters: Parameters | None = None) -> T:
        """The one value of a query that has one row and one column."""
        [[value]] = await self.tuples(list[Any], sql, parameters)
        return msgspec.convert(value, kind, strict=False)

    async def insert(self, table: str, rows: Sequence[object]) -> None:
        """Returns once the rows are stored. Their fields are the table's columns."""
        if rows:
            await self.engine.insert(table, _ENCODER.encode_lines(rows))

    async def command(self, sql: str, parameters: Parameters | None = None, settings: Parameters | None = None) -> None:
        await self.engine.command(*_bound(sql, parameters), settings or {})

    async def close(self) -> None:
        await self.engine.close()

    async def _read(self, sql: str, form: str, parameters: Parameters | None) -> bytes:
        sql, parameters = _bound(sql, parameters)
        return await self.engine.read(sql, form, parameters)
