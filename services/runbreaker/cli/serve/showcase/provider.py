"""A stand-in for OpenAI's chat completions. It costs nothing, and reports usage as the real one does."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Final

from aiohttp import web

STUCK_TOOL: Final = "run_tests"
_TEXT: Final = "This reply comes from the demo's stand-in provider."
_OUTPUT_TOKENS: Final = 1000
_THINKING_SECONDS: Final = 0.2


@asynccontextmanager
async def serving() -> AsyncIterator[str]:
    """Yields its base URL."""
    app = web.Application(client_max_size=64 * 1024**2)
    app.router.add_post("/v1/chat/completions", _complete)
    app.router.add_route("*", "/{path:.*}", _unknown)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    finally:
        await runner.cleanup()


async def _unknown(request: web.Request) -> web.Response:
    message = "The demo's provider only answers /v1/chat/completions. Use `runbreaker up` for the rest."
    return web.json_response({"error": {"message": message, "type": "invalid_request_error"}}, status=404)


async def _complete(request: web.Request) -> web.StreamResponse:
    body = await request.json()
    await asyncio.sleep(_THINKING_SECONDS)
    limit = body.get("max_completion_tokens") or body.get("max_tokens") or _OUTPUT_TOKENS
    prompt, output = len(await request.read()) // 4, min(limit, _OUTPUT_TOKENS)
    usage = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    message = {"role": "assistant", "content": _TEXT} | _tool_call(body)
    reason = "tool_calls" if "tool_calls" in message else "stop"
    head = {"id": "chatcmpl-demo", "created": 0, "model": body.get("model")}
    if not body.get("stream"):
        choice = {"index": 0, "message": message, "finish_reason": reason}
        return web.json_response(head | {"object": "chat.completion", "choices": [choice], "usage": usage})
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]},
        {"choices": [], "usage": usage},
    ]
    events = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    text = "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])
    return web.Response(text=text, content_type="text/event-stream")


def _tool_call(body: dict[str, Any]) -> dict[str, Any]:
    """Asked for "N images" and offered a tool, it calls that tool N times. The examples rely on this.

    Offered STUCK_TOOL, it never tires of that.
    """
    messages = body.get("messages") or []
    wanted = re.search(r"([0-9]{1,3}) images", json.dumps(messages))
    done = sum(message.get("role") == "tool" for message in messages)
    function = body["tools"][0].get("function") if body.get("tools") else None
    if not function or (function["name"] != STUCK_TOOL and (wanted is None or done >= int(wanted[1]))):
        return {}
    arguments = dict.fromkeys(function.get("parameters", {}).get("required", ()), f"picture {done + 1}")
    call = {"name": function["name"], "arguments": json.dumps(arguments)}
    return {"tool_calls": [{"index": 0, "id": f"call_{done}", "type": "function", "function": call}]}
