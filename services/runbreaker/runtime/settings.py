"""Turns settings models into options: the field `foo_bar` is the flag --foo-bar and the variable RUNBREAKER_FOO_BAR."""

import functools
import json
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, Literal, get_args, get_origin

import click
from pydantic import BaseModel, ConfigDict, Field, SecretStr, ValidationError
from pydantic.fields import FieldInfo

PREFIX: Final = "RUNBREAKER_"
_METAVARS: Final = {dict: "JSON", list: "JSON", SecretStr: "SECRET", Path: "PATH", int: "INTEGER", float: "NUMBER"}


class ServerSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    host: str = Field(default="127.0.0.1", min_length=1, description="The address to listen on.")


class DataSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    data: Path = Field(
        default=Path("runbreaker-data"), description="This process's own directory. It is made if absent."
    )


class LogSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    log_format: Literal["text", "json"] = Field(
        default="text", description="How log lines are written to standard error."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        default="info", description="The least that is logged."
    )


def with_settings(**models: type[BaseModel]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give a command an option for each field of the models, and pass it the models under these names."""
    fields = {name: field for model in models.values() for name, field in model.model_fields.items()}

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(**arguments: Any) -> Any:
            given = {
                name: value for name, field in fields.items() if (value := _take(arguments, name, field)) is not None
            }
            return function(**arguments, **{name: _validate(model, given) for name, model in models.items()})

        decorated: Callable[..., Any] = call
        for name, field in reversed(fields.items()):
            if _may_be_in_a_file(field):
                decorated = _option(f"{name}_file", f"A file that holds {_flag(name)}.", "PATH")(decorated)
            decorated = _option(name, _describe(field), _metavar(field))(decorated)
        return decorated

    return decorate


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _both_names(name: str) -> str:
    return f"{PREFIX}{name.upper()} ({_flag(name)})"


def _option(name: str, text: str, metavar: str | None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    flag = _flag(name) if metavar else f"{_flag(name)}/--no-{_flag(name)[2:]}"
    return click.option(
        flag, name, default=None, envvar=PREFIX + name.upper(), show_envvar=True, metavar=metavar, help=text
    )


def _kinds(annotation: Any) -> list[Any]:
    """The annotation and all that is nested in it, outermost first."""
    return [get_origin(annotation) or annotation, *(kind for each in get_args(annotation) for kind in _kinds(each))]


def _metavar(field: FieldInfo) -> str | None:
    """None for a switch."""
    if get_origin(field.annotation) is Literal:
        return "|".join(get_args(field.annotation))
    for kind in _kinds(field.annotation):
        if kind is bool:
            return None
        if isinstance(kind, type) and kind in _METAVARS:
            return _METAVARS[kind]
    return "TEXT"


def _may_be_in_a_file(field: FieldInfo) -> bool:
    return _metavar(field) in ("SECRET", "JSON")


def _describe(field: FieldInfo) -> str:
    default = field.get_default(call_default_factory=True)
    shown = not field.is_required() and not isinstance(default, bool) and default not in (None, "", {}, [])
    return f"{field.description} Default: {default}." if shown else field.description or ""


def _take(arguments: dict[str, Any], name: str, field: FieldInfo) -> Any:
    value = arguments.pop(name)
    if name.endswith("port") and str(value).startswith("tcp://") and value == os.environ.get(PREFIX + name.upper()):
        return None  # Kubernetes sets such a variable for each Service, such as one named runbreaker-edge
    if _may_be_in_a_file(field) and (path := arguments.pop(f"{name}_file")):
        if value is not None:
            raise click.UsageError(f"Set {_both_names(name)} or {_both_names(f'{name}_file')}, not both.")
        try:
            value = Path(path).read_text(encoding="utf-8-sig").strip()
        except OSError as error:
            raise click.UsageError(f"{_both_names(f'{name}_file')}: cannot read {path}: {error.strerror}.") from None
        except UnicodeError:
            raise click.UsageError(f"{_both_names(f'{name}_file')}: {path} is not UTF-8 text.") from None
        if not value:
            raise click.UsageError(f"{_both_names(f'{name}_file')}: {path} is empty.")
    if value is None or _metavar(field) != "JSON":
        return value
    try:
        return json.loads(value, object_pairs_hook=_once_each)
    except (ValueError, RecursionError) as error:
        raise click.UsageError(f"{_both_names(name)} is not valid JSON: {error}.{_quotes_hint(value)}") from None


def _once_each(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """Otherwise the last of two values would win in silence."""
    if repeated := [name for name, count in Counter(name for name, _ in fields).items() if count > 1]:
        raise ValueError(f"it gives {repeated[0][:80]!r} twice")
    return dict(fields)


def _validate(model: type[BaseModel], given: dict[str, Any]) -> BaseModel:
    try:
        return model.model_validate({name: value for name, value in given.items() if name in model.model_fields})
    except ValidationError as error:
        lines = []
        for problem in error.errors():  # never the value itself, which may be a secret
            message = problem["msg"].removeprefix("Value error, ")
            where = [str(part) for part in problem["loc"]]
            inner = f" at {'.'.join(where[1:])}" if where[1:] else ""
            hint = _quotes_hint(given.get(where[0])) if where else ""
            lines.append(f"{_both_names(where[0])}{inner}: {message}{hint}" if where else message)
        raise click.UsageError("\n".join(lines)) from None


def _quotes_hint(value: object) -> str:
    if isinstance(value, str) and value.startswith(('"', "'")) and value.rstrip().endswith(value[0]):
        return " (The value is in quotes. `docker run --env-file` keeps them, so write it without.)"
    return ""
