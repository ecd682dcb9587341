"""Derives the OpenAPI description from the table of routes. `python -m runbreaker.console.api.openapi` writes it."""

import inspect
import json
import re
from pathlib import Path
from typing import Any, Final, get_type_hints

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, models_json_schema

from runbreaker.console.actions import Endpoint
from runbreaker.console.actions.caps import WINDOWS
from runbreaker.console.api.routes import PREFIX, ROUTES
from runbreaker.console.api.stream import follow_events
from runbreaker.console.exports.cloudevents import Event
from runbreaker.console.views import Failure

FILE: Final = Path(__file__).with_name("openapi.json")

_ERRORS: Final = {
    400: ("Invalid", "A field is unknown, missing or wrong, or the body is no JSON object."),
    401: ("Unauthorized", "No token, or not a present member's."),
    403: ("Forbidden", "The member's role is too low."),
    404: ("NotFound", "No such thing in this organization."),
    408: ("TooSlow", "The body did not arrive in time."),
    409: ("Conflict", "The present state does not allow it."),
    413: ("TooLarge", "The body is too large."),
    429: ("TooMany", "Too many failed sign-ins from this address, or too many event streams."),
    503: ("Unavailable", "The ledger or the history did not answer."),
}
_WEBHOOK_HEADERS: Final = ("webhook-id", "webhook-timestamp", "webhook-signature")


class _Schemas(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def normalize_name(self, name: str) -> str:
        return _plain_name(name)


def describe() -> dict[str, Any]:
    models: list[tuple[type[BaseModel], JsonSchemaMode]] = [(Failure, "serialization"), (Event, "serialization")]
    models += [(route.body, "validation") for route in ROUTES if route.body]
    models += [(_view(route), "serialization") for route in ROUTES]
    template = "#/components/schemas/{model}"
    schemas = models_json_schema(models, ref_template=template, schema_generator=_Schemas)[1]["$defs"]
    paths: dict[str, dict[str, Any]] = {}
    for route in ROUTES:
        paths.setdefault(PREFIX + route.path, {})[route.method.lower()] = _operation(route)
    delivery = {
        "summary": "An event, signed by the Standard Webhooks rules.",
        "security": [],
        "parameters": [_parameter(name, "header", {"type": "string"}, required=True) for name in _WEBHOOK_HEADERS],
        "requestBody": {"required": True, "content": _json(Event)},
        "responses": {"2XX": {"description": "Received. Any other answer but 410 is retried."}},
    }
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "runbreaker console API",
            "version": "1",
            "description": "Dollars are decimal strings. `x-role` is the least role that an operation needs. "
            "With `x-developer`, a Developer may use it too, on what is their own.",
        },
        "security": [{"token": []}],
        "paths": paths,
        "webhooks": {"event": {"post": delivery}},
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer", "description": "A member's token."}},
            "responses": {name: {"description": text, "content": _json(Failure)} for name, text in _ERRORS.values()},
            "schemas": schemas,
        },
    }


def _operation(route: Endpoint) -> dict[str, Any]:
    function, in_path = route.action.function, re.findall(r"\{(\w+)\}", route.path)
    parameters = [
        _parameter(name, "path", {"type": "string"} | ({"enum": WINDOWS} if name == "window" else {}), required=True)
        for name in in_path
    ]
    if route.query:
        fields = route.query.model_json_schema(schema_generator=_Schemas)["properties"]
        parameters += [_parameter(name, "query", schema) for name, schema in fields.items()]
    content = _json(_view(route))
    if route.action is follow_events:
        parameters.append(_parameter("Last-Event-ID", "header", {"type": "string"}))
        content = {"text/event-stream": {"schema": {"type": "string", "description": "Each `data` is an Event."}}}
    elif route.file:
        content["text/csv"] = {"schema": {"type": "string"}}
    errors = [400, 401, 429, 503]
    errors += [404] if in_path else []
    errors += [403] if route.method != "GET" or not route.action.developer else []
    errors += [408, 409, 413] if route.method != "GET" else []
    name = function.__name__  # two routes may share an action
    name = name.replace("_cap", "_key_cap") if route.path.startswith("/keys/{key_id}/caps") else name
    name = name.replace("_tag_cap", "_value_cap") if "value" in in_path else name
    return {
        "operationId": name,
        "summary": inspect.getdoc(function),
        "tags": [function.__module__.rpartition(".")[2]],
        "x-role": route.action.role,
        "x-developer": route.action.developer,
        "parameters": parameters,
        **({"requestBody": {"required": True, "content": _json(route.body)}} if route.body else {}),
        "responses": {
            str(route.status): {"description": "Done.", "content": content},
            **{str(status): {"$ref": f"#/components/responses/{_ERRORS[status][0]}"} for status in sorted(errors)},
        },
    }


def _parameter(name: str, place: str, schema: dict[str, Any], *, required: bool = False) -> dict[str, Any]:
    described = {"description": schema.pop("description")} if "description" in schema else {}
    return {"name": name, "in": place, "required": required, **described, "schema": schema}


def _view(route: Endpoint) -> type[BaseModel]:
    return Event if route.action is follow_events else get_type_hints(route.action.function)["return"]


def _json(model: type[BaseModel]) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": f"#/components/schemas/{_plain_name(model.__name__)}"}}}


def _plain_name(name: str) -> str:
    return re.sub(r"Page\[(.+)\]", r"\1Page", name)


if __name__ == "__main__":
    FILE.write_text(json.dumps(describe(), indent=1) + "\n")
