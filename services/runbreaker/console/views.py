"""The parts of every view. In Python, money is nano-dollars and time is Unix milliseconds."""

from typing import Annotated, Literal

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


class Problem(View):
    """`param` names the field at fault, if one is."""

    code: str
    message: str
    param: str | None


class Failure(View):
    error: Problem


class Removed(View):
    removed: Literal[True]
