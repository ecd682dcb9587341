"""Requests in each API's shape: the ones that tests send, and what the stand-in provider reads from them."""

import json
import re

PROMPT = "tok " * 1000
PATHS = {
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "compact": "/v1/responses/compact",
    "embeddings": "/v1/embeddings",
    "images": "/v1/images/generations",
    "messages": "/v1/messages",
    "gemini": "/v1beta/models/m:generateContent",
    "gemini-stream": "/v1beta/models/m:streamGenerateContent",
}


def call_c(api="chat", **fields):
    """The body of a call with 1,000 input tokens and a limit of 500, which costs $0.0105 on model m."""
    if api.startswith("gemini"):
        contents = [{"role": "user", "parts": [{"text": PROMPT}]}]
        return {"contents": contents, "generationConfig": {"maxOutputTokens": 500}} | fields
    conversation = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 500}
    body = {
        "chat": conversation,
        "messages": conversation,
        "responses": {"input": PROMPT, "max_output_tokens": 500},
        "images": {"prompt": PROMPT},
    }
    return {"model": "m"} | body.get(api, {"input": PROMPT}) | fields


def output_limit(request):
    limits = [request.get(name) for name in ("max_completion_tokens", "max_tokens", "max_output_tokens")]
    limits.append((request.get("generationConfig") or {}).get("maxOutputTokens"))
    return next((int(limit) for limit in limits if limit is not None), None)


def most_searches(request):
    tools = [tool for tool in request.get("tools") or () if "web_search" in str(tool.get("type"))]
    return (request.get("max_tool_calls") or tools[0].get("max_uses") or 10**9) if tools else 0


def next_tool_call(request, turns):
    """A call of the first tool offered, until the conversation holds so many results. None leaves it to "N images"."""
    if not request.get("tools"):
        return None
    conversation = json.dumps(request.get("messages") or request.get("input") or request.get("contents"))
    if turns is None:
        asked = re.search(r"(\d+) images", conversation)
        turns = int(asked[1]) if asked else 0
    if (
        len(re.findall(r'"role": "tool"|"function_call_output"|"tool_result"|"functionResponse"', conversation))
        >= turns
    ):
        return None
    tool = request["tools"][0]
    tool = tool.get("function") or tool.get("functionDeclarations", [tool])[0]
    schema = tool.get("parameters") or tool.get("input_schema") or {}
    return tool["name"], dict.fromkeys(schema.get("required", []), "example")
