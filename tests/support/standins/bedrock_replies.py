"""Bedrock's replies and its binary frames. A stream yields (event type, payload, output tokens in it)."""

import base64
import json
import zlib

from tests.support.standins import provider_replies as replies


def frame(kind, payload, message_type="event"):
    headers = {f":{message_type}-type": kind, ":content-type": "application/json", ":message-type": message_type}
    head = b""
    for name, value in headers.items():
        head += bytes([len(name)]) + name.encode() + b"\x07" + len(value).to_bytes(2) + value.encode()
    data = json.dumps(payload | {"p": "abcdefghijklmnopqrstuvwxyzABCDEFGH"[: len(str(payload)) % 33]}).encode()
    start = (16 + len(head) + len(data)).to_bytes(4) + len(head).to_bytes(4)
    start += zlib.crc32(start).to_bytes(4) + head + data
    return start + zlib.crc32(start).to_bytes(4)


def _metadata(turn):
    usage = {
        "inputTokens": turn.input_tokens - turn.cached_tokens - turn.cache_write_tokens,
        "outputTokens": turn.output_tokens,
        "totalTokens": turn.input_tokens + turn.output_tokens,
        "cacheReadInputTokens": turn.cached_tokens,
        "cacheWriteInputTokens": turn.cache_write_tokens,
    }
    return {"usage": usage, "metrics": {"latencyMs": 1}}


def converse(turn):
    content = [{"text": turn.whole_text()}]
    if turn.tool:
        content.append({"toolUse": {"toolUseId": f"tooluse_{turn.id}", "name": turn.tool[0], "input": turn.tool[1]}})
    message = {"role": "assistant", "content": content}
    return {
        "output": {"message": message},
        "stopReason": turn.reason("end_turn", "tool_use", "max_tokens"),
    } | _metadata(turn)


def converse_stream(turn):
    yield "messageStart", {"role": "assistant"}, 0
    for text, tokens in turn.pieces():
        yield "contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": text}}, tokens
    yield "contentBlockStop", {"contentBlockIndex": 0}, 0
    yield "messageStop", {"stopReason": turn.reason("end_turn", "end_turn", "max_tokens")}, 0
    yield "metadata", _metadata(turn), 0


def invoke(turn):
    return replies.messages(turn, {}) if "claude" in turn.model else {"generation": turn.whole_text()}


def invoke_stream(turn):
    if "claude" in turn.model:
        events = [(data, tokens) for _, data, tokens in replies.messages_stream(turn, {})]
    else:
        events = [({"generation": text}, tokens) for text, tokens in turn.pieces()] + [({"generation": ""}, 0)]
    counts = {"inputTokenCount": turn.input_tokens - turn.cached_tokens, "outputTokenCount": turn.output_tokens}
    events[-1][0]["amazon-bedrock-invocationMetrics"] = counts
    for data, tokens in events:
        yield "chunk", {"bytes": base64.b64encode(json.dumps(data).encode()).decode()}, tokens
