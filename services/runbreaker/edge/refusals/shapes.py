"""Adds to a refusal what one API's clients need if they are to show its sentence. The common shape stays whole."""

import re
from typing import Final

from aiohttp import web

from runbreaker.edge.refusals import RefusedError

_is_anthropics: Final = re.compile(r"/v1/messages(?:/|$)|[rR]awPredict$").search
_is_bedrocks: Final = re.compile(r"/upstreams/[^/]+/model/").match
_NOT_IN_A_STATUS_LINE: Final = re.compile(r"[^ -~]")


def answer(request: web.BaseRequest, refused: RefusedError) -> web.Response:
    path = request.path
    if _is_bedrocks(path):
        # boto3 reads the code from this header, and the sentence from the top level.
        refused.headers["x-amzn-ErrorType"] = refused.refusal.name
        return refused.response(type="error", message=refused.sentence)
    if _is_anthropics(path) or "anthropic-version" in request.headers:
        return refused.response(type="error")
    response = refused.response()
    if "/models/" in path and "ai-sdk/" in request.headers.get("user-agent", ""):
        # Its Google provider takes only Google's shape, whose code is a number, and else shows the status line.
        response.set_status(response.status, _NOT_IN_A_STATUS_LINE.sub("?", refused.sentence))
    return response
