"""Messages to and from Avro's single-object encoding: two marker bytes, the schema's fingerprint, the body."""

import json
from io import BytesIO
from typing import Any, Final, Generic, TypeVar, get_args

import msgspec
from fastavro import parse_schema, schemaless_reader, schemaless_writer
from fastavro.schema import fingerprint, to_parsing_canonical_form
from msgspec import Struct

from runbreaker.schemas.answers import Answer, Answers
from runbreaker.schemas.avsc import NAMESPACE, path_of
from runbreaker.schemas.commands import Command, Commands
from runbreaker.schemas.directory import DirectoryRow, Entry
from runbreaker.schemas.errors import NewerSchemaError as NewerSchemaError
from runbreaker.schemas.events import Events
from runbreaker.schemas.fields import Id, ReplyTo, Time
from runbreaker.schemas.levels import LEVEL, unknown_literal
from runbreaker.schemas.trips import Trip

M = TypeVar("M", bound=Struct)

_MARKER: Final = b"\xc3\x01"
_HEADER_SIZE: Final = 10
_BRANCHES: Final = {f"{NAMESPACE}.{kind.__name__}": kind for kind in get_args(Command | Answer | Entry)}
_BRANCH_NAMES: Final = {kind: name for name, kind in _BRANCHES.items()}


class MalformedError(ValueError):
    """The bytes are no message of this kind, or a value in it is out of bounds."""


class Codec(Generic[M]):
    """Writes the version of one message that a level asks for, and reads every version."""

    def __init__(self, message: type[M]) -> None:
        self._message = message
        self._schemas: dict[bytes, Any] = {}
        self._headers: dict[int, bytes] = {}
        for level in range(1, LEVEL + 1):
            schema = json.loads(path_of(message, level).read_bytes())
            header = _MARKER + bytes.fromhex(fingerprint(to_parsing_canonical_form(schema), "CRC-64-AVRO"))
            self._schemas[header] = parse_schema(schema)
            self._headers[level] = header

    def encode(self, message: M, level: int = LEVEL) -> bytes:
        """Fields that the level lacks are left out. `require_level` tells beforehand whether that would matter."""
        header, out = self._headers[level], BytesIO()
        out.write(header)
        schemaless_writer(out, self._schemas[header], self._flatten(message))
        return out.getvalue()

    def decode(self, data: bytes) -> M:
        if len(data) < _HEADER_SIZE or not data.startswith(_MARKER):
            raise MalformedError("not in Avro's single-object encoding")
        schema = self._schemas.get(data[:_HEADER_SIZE])
        if schema is None:
            raise NewerSchemaError(
                f"{self._message.__name__} record with the unknown schema {data[2:_HEADER_SIZE].hex()}: "
                "a later release of runbreaker wrote it. Upgrade this process."
            )
        body = BytesIO(data)
        body.seek(_HEADER_SIZE)
        try:
            plain = schemaless_reader(body, schema, None, return_record_name=True, return_record_name_override=True)
        except Exception as error:  # fastavro raises many kinds, MemoryError for a wild length among them
            raise MalformedError("the body does not fit its schema") from error
        try:
            return self._build(plain)
        except msgspec.ValidationError as error:
            raise MalformedError(str(error)) from error

    def _flatten(self, message: M) -> Any:
        return msgspec.to_builtins(message)

    def _build(self, plain: Any) -> M:
        return msgspec.convert(plain, self._message)


def _to_branch(member: Struct) -> tuple[str, Any]:
    """Naming the branch spares fastavro from trying each record of the union in turn."""
    return _BRANCH_NAMES[type(member)], msgspec.to_builtins(member)


def _from_branch(branch: tuple[str, Any]) -> Any:
    return msgspec.convert(branch[1], _BRANCHES[branch[0]])


def check(command: Struct) -> None:
    """Raise MalformedError if a value is out of bounds, as the ledger would on reading it."""
    try:
        msgspec.msgpack.decode(msgspec.msgpack.encode(command), type=type(command))
    except (msgspec.ValidationError, OverflowError, UnicodeError) as error:
        raise MalformedError(str(error)) from error


class _CommandsCodec(Codec[Commands]):
    class _Sender(Struct):
        sender: Id
        reply_to: ReplyTo
        clock: Time = 0

    def decode(self, data: bytes) -> Commands:
        record = super().decode(data)
        if not data.startswith(self._headers[LEVEL]):
            # To Avro a literal is any string. A worker that applied what an older one rejects would fork the ledger.
            level = next(level for level, header in self._headers.items() if data.startswith(header))
            for command in record.commands:
                if problem := unknown_literal(command, level):
                    raise MalformedError(problem)
        return record

    def _flatten(self, message: Commands) -> Any:
        return msgspec.structs.asdict(message) | {"commands": [_to_branch(each) for each in message.commands]}

    def _build(self, plain: Any) -> Commands:
        head = msgspec.convert(plain, self._Sender)
        return Commands(head.sender, head.reply_to, [_from_branch(each) for each in plain["commands"]], head.clock)


class _AnswersCodec(Codec[Answers]):
    def _flatten(self, message: Answers) -> Any:
        return {"partition": message.partition, "answers": [_to_branch(each) for each in message.answers]}

    def _build(self, plain: Any) -> Answers:
        return Answers(plain["partition"], [_from_branch(each) for each in plain["answers"]])


class _EventsCodec(Codec[Events]):
    def _flatten(self, message: Events) -> Any:
        asdict = msgspec.structs.asdict  # to_builtins would leave out a receipt's defaults, which Avro needs
        return {"receipts": list(map(asdict, message.receipts)), "runs": list(map(asdict, message.runs))}


class _DirectoryCodec(Codec[DirectoryRow]):
    def _flatten(self, message: DirectoryRow) -> Any:
        return {"entry": _to_branch(message.entry)}

    def _build(self, plain: Any) -> DirectoryRow:
        return DirectoryRow(_from_branch(plain["entry"]))


COMMANDS: Final = _CommandsCodec(Commands)
ANSWERS: Final = _AnswersCodec(Answers)
EVENTS: Final = _EventsCodec(Events)
DIRECTORY: Final = _DirectoryCodec(DirectoryRow)
TRIPS: Final = Codec(Trip)
