"""An API as a cloud serves it, with the model named in the path. There, what the body names counts for nothing."""

import re
from dataclasses import replace
from typing import Final

import msgspec

from runbreaker.metering.apis.api import Api, Ask

_first_field: Final = re.compile(rb'\s*\{(?=\s*")').match


def with_model_in_path(api: Api) -> Api:
    def read(body: bytes, model: str) -> Ask:
        if opening := _first_field(body):
            body = b"".join((b'{"model":', msgspec.json.encode(model), b",", memoryview(body)[opening.end() :]))
        ask = api.read(body, model)
        ask.model = model
        return ask

    return replace(api, read=read)
