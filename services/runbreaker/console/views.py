"""The parts of every view. In Python, money is nano-dollars and time is Unix milliseconds."""

from functools import cache
from types import NoneType
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, PlainSerializer, WithJsonSchema

from runbreaker.schemas.money import format_usd
from runbreaker.schemas.trips import format_time

Usd = Annotated[
    int,
    PlainSerializer(format_usd),
    WithJsonSchema({"type": "string", "pattern": r"^-?[0-9]+\.[0-9]{6,9}$", "examples": ["0.500000"]}),
]
Time = Annotated[int, PlainSerializer(format_time), WithJsonSchema({"type": "string", "format": "date-time"})]


class View(BaseModel):
    model_config = ConfigDict(frozen=True)

    @classmethod
    def from_row(cls, row: object, /, **values: Any) -> Self:
        """Each field that is not in `values` takes the row's attribute of the same name, less a money suffix.

        Rows write "none" as 0 or "", which becomes null where the field allows it. No dollars stay 0.
        """
        for name, attribute, nullable in _fields(cls):
            if name not in values:
                value = getattr(row, attribute)
                values[name] = value or None if nullable and name == attribute else value
        return cls(**values)


@cache
def _fields(view: type[View]) -> list[tuple[str, str, bool]]:
    return [
        (name, name.removesuffix("_usd").removesuffix("_per_mtok"), NoneType in get_args(field.annotation))
        for name, field in view.model_fields.items()
    ]


class Problem(View):
    """`param` names the field at fault, if one is."""

    code: str
    message: str
    param: str | None


class Failure(View):
    error: Problem


class Removed(View):
    removed: Literal[True]
