"""The stand-in provider's replies, in each API's shape. A stream yields (event name, data, output tokens in it)."""

import json
from dataclasses import dataclass, replace

WORD = "tok "  # one output token
CREATED = 1_798_000_000


@dataclass
class Turn:
    """What the model says. input_tokens includes the cached and written ones, and output_tokens the reasoning."""

    id: str
    model: str
    input_tokens: int
    output_tokens: int
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    tier: str | None = None
    text: str | None = None
    pad: int = 0
    tokens_per_chunk: int = 10
    tool: tuple[str, dict] | None = None
    usage: bool = True
    tokens_per_second: float = 0
    at_limit: bool = False  # the model had more to say than the request's limit allowed
    searches: int = 0
    search_tokens: int = 0

    def after(self, searches):
        """The turn with the input that so many searches add."""
        return replace(self, input_tokens=self.input_tokens + searches * self.search_tokens, search_tokens=0)

    @property
    def thinks(self):
        """Whether a stream has a block for reasoning, which takes time."""
        return bool(self.tokens_per_second and self.reasoning_tokens)

    def reason(self, ended, called, at_limit):
        return at_limit if self.at_limit else called if self.tool else ended

    def pieces(self):
        """The text in chunks, each with the tokens billed for it."""
        if self.text is not None:
            yield self.text, self.output_tokens
        else:
            shown = self.output_tokens - self.reasoning_tokens
            for start in range(0, shown, self.tokens_per_chunk):
                count = min(self.tokens_per_chunk, shown - start)
                yield WORD * count, count
        if self.pad:
            yield "x" * self.pad, 0

    def whole_text(self):
        return "".join(text for text, _ in self.pieces())


def _chat_head(turn, kind):
    head = {"id": f"chatcmpl-{turn.id}", "object": kind, "created": CREATED, "model": turn.model}
    return head | {"service_tier": turn.tier or "default"}


def _chat_usage(turn):
    return {
        "prompt_tokens": turn.input_tokens,
        "completion_tokens": turn.output_tokens,
        "total_tokens": turn.input_tokens + turn.output_tokens,
        "prompt_tokens_details": {"cached_tokens": turn.cached_tokens, "cache_write_tokens": turn.cache_write_tokens},
        "completion_tokens_details": {"reasoning_tokens": turn.reasoning_tokens},
    }


def _chat_call(turn):
    function = {"name": turn.tool[0], "arguments": json.dumps(turn.tool[1])}
    return {"id": f"call_{turn.id}", "type": "function", "function": function}


def chat(turn, request):
    message = {"role": "assistant", "content": turn.whole_text()}
    if turn.tool:
        message["tool_calls"] = [_chat_call(turn)]
    choice = {"index": 0, "message": message, "finish_reason": turn.reason("stop", "tool_calls", "length")}
    usage = {"usage": _chat_usage(turn)} if turn.usage else {}
    return _chat_head(turn, "chat.completion") | {"choices": [choice]} | usage


def chat_stream(turn, request):
    with_usage = turn.usage and (request.get("stream_options") or {}).get("include_usage")
    head = _chat_head(turn, "chat.completion.chunk")

    def chunk(delta, finish=None):
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        return head | {"choices": choices} | ({"usage": None} if with_usage else {})

    yield None, chunk({"role": "assistant", "content": ""}), 0
    for text, tokens in turn.pieces():
        yield None, chunk({"content": text}), tokens
    if turn.tool:
        yield None, chunk({"tool_calls": [{"index": 0} | _chat_call(turn)]}), 0
    yield None, chunk({}, turn.reason("stop", "tool_calls", "length")), 0
    if with_usage:
        yield None, head | {"choices": [], "usage": _chat_usage(turn)}, 0
    yield None, "[DONE]", 0


def _work_items(turn):
    """What comes before a response's message, each with its output tokens."""
    search = {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "tok"}}
    items = [(search | {"id": f"ws_{turn.id}_{number}"}, 0) for number in range(turn.searches)]
    thought = {"type": "reasoning", "id": f"rs_{turn.id}", "summary": []}
    return items + [(thought, turn.reasoning_tokens)] * turn.thinks


def begins_a_search(event):
    kind = event.get("type") if isinstance(event, dict) else None
    if kind == "response.output_item.added":
        return event["item"]["type"] == "web_search_call"
    return kind == "content_block_start" and event["content_block"]["type"] == "server_tool_use"


def _response_items(turn):
    part = {"type": "output_text", "text": turn.whole_text(), "annotations": [], "logprobs": []}
    items = [{"type": "message", "id": f"msg_{turn.id}", "role": "assistant", "status": "completed", "content": [part]}]
    if turn.tool:
        call = {"type": "function_call", "id": f"fc_{turn.id}", "call_id": f"call_{turn.id}", "status": "completed"}
        items.append(call | _chat_call(turn)["function"])
    return items


def responses(turn, request, status="completed"):
    over, turn = status == "completed", turn.after(turn.searches)
    short = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    usage = {
        "input_tokens": turn.input_tokens,
        "input_tokens_details": _chat_usage(turn)["prompt_tokens_details"],
        "output_tokens": turn.output_tokens,
        "output_tokens_details": {"reasoning_tokens": turn.reasoning_tokens},
        "total_tokens": turn.input_tokens + turn.output_tokens,
    }
    return {
        "id": f"resp_{turn.id}",
        "object": "response",
        "created_at": CREATED,
        "status": status,
        "background": bool(request.get("background")),
        "model": turn.model,
        "output": [item for item, _ in _work_items(turn)] + _response_items(turn) if over else [],
        "parallel_tool_calls": True,
        "service_tier": turn.tier or "default",
        "tool_choice": "auto",
        "tools": request.get("tools") or [],
        "usage": usage if over and turn.usage else None,
    } | (short if over and turn.at_limit else {})


def responses_stream(turn, request):
    for number, (name, data, tokens) in enumerate(_response_events(turn, request)):
        yield f"response.{name}", {"type": f"response.{name}", "sequence_number": number} | data, tokens


def _response_events(turn, request):
    message, *calls = _response_items(turn)
    part = message["content"][0]
    first = len(work := _work_items(turn))
    place = {"item_id": message["id"], "output_index": first, "content_index": 0}
    yield "created", {"response": responses(turn, request, "in_progress")}, 0
    for index, (item, tokens) in enumerate(work):
        yield "output_item.added", {"output_index": index, "item": item}, 0
        yield "output_item.done", {"output_index": index, "item": item}, tokens
    yield "output_item.added", {"output_index": first, "item": message | {"content": [], "status": "in_progress"}}, 0
    yield "content_part.added", place | {"part": part | {"text": ""}}, 0
    for text, tokens in turn.pieces():
        yield "output_text.delta", place | {"delta": text, "logprobs": []}, tokens
    yield "output_text.done", place | {"text": part["text"], "logprobs": []}, 0
    yield "content_part.done", place | {"part": part}, 0
    yield "output_item.done", {"output_index": first, "item": message}, 0
    for call in calls:
        yield "output_item.added", {"output_index": first + 1, "item": call | {"arguments": ""}}, 0
        yield (
            "function_call_arguments.delta",
            {"item_id": call["id"], "output_index": first + 1, "delta": call["arguments"]},
            0,
        )
        yield "output_item.done", {"output_index": first + 1, "item": call}, 0
    yield "incomplete" if turn.at_limit else "completed", {"response": responses(turn, request)}, 0


def compact(turn, request):
    reply = {"id": f"resp_{turn.id}", "object": "response.compaction", "created_at": CREATED}
    item = {"type": "compaction", "id": f"cmp_{turn.id}", "encrypted_content": "c2VhbGVk"}
    return reply | {"output": [item], "usage": responses(turn, request)["usage"]}


def embeddings(turn, request):
    vector = "AAAAPwAAgD4=" if request.get("encoding_format") == "base64" else [0.5, 0.25]
    usage = {"prompt_tokens": turn.input_tokens, "total_tokens": turn.input_tokens}
    data = [{"object": "embedding", "index": 0, "embedding": vector}]
    return {"object": "list", "model": turn.model, "data": data} | ({"usage": usage} if turn.usage else {})


def images(turn, request):
    usage = {
        "input_tokens": turn.input_tokens,
        "input_tokens_details": {"text_tokens": turn.input_tokens, "image_tokens": 0},
        "output_tokens": turn.output_tokens,
        "total_tokens": turn.input_tokens + turn.output_tokens,
    }
    return {"created": CREATED, "data": [{"b64_json": "aW1hZ2U="}]} | ({"usage": usage} if turn.usage else {})


def images_stream(turn, request):
    partial, completed = "image_generation.partial_image", "image_generation.completed"
    yield partial, {"type": partial, "b64_json": "aW0=", "partial_image_index": 0}, turn.output_tokens
    yield completed, {"type": completed, "b64_json": "aW1hZ2U=", "usage": images(turn, request).get("usage")}, 0


def _message_usage(turn):
    turn = turn.after(turn.searches)
    return ({"server_tool_use": {"web_search_requests": turn.searches}} if turn.searches else {}) | {
        "input_tokens": turn.input_tokens - turn.cached_tokens - turn.cache_write_tokens,
        "cache_creation_input_tokens": turn.cache_write_tokens,
        "cache_read_input_tokens": turn.cached_tokens,
        "output_tokens": turn.output_tokens,
    }


def messages(turn, request):
    content = [{"type": "text", "text": turn.whole_text()}]
    if turn.tool:
        content.append({"type": "tool_use", "id": f"toolu_{turn.id}", "name": turn.tool[0], "input": turn.tool[1]})
    return {
        "id": f"msg_{turn.id}",
        "type": "message",
        "role": "assistant",
        "model": turn.model,
        "content": content,
        "stop_reason": turn.reason("end_turn", "tool_use", "max_tokens"),
        "stop_sequence": None,
        "usage": _message_usage(turn) | {"service_tier": turn.tier or "standard"} if turn.usage else None,
    }


def messages_stream(turn, request):
    for name, data, tokens in _message_events(turn, messages(turn, request)):
        yield name, {"type": name} | data, tokens


def _message_events(turn, whole):
    first = whole["usage"] and whole["usage"] | _message_usage(replace(turn, searches=0, output_tokens=1))
    if first:
        first.pop("server_tool_use", None)
    yield "message_start", {"message": whole | {"content": [], "stop_reason": None, "usage": first}}, 0
    search = {"type": "server_tool_use", "id": f"srvtoolu_{turn.id}", "name": "web_search", "input": {}}
    thought = {"type": "thinking", "thinking": "", "signature": ""}
    work = [(search, 0)] * turn.searches + [(thought, turn.reasoning_tokens)] * turn.thinks
    for index, (block, tokens) in enumerate(work):
        yield "content_block_start", {"index": index, "content_block": block}, 0
        yield "content_block_stop", {"index": index}, tokens
    index = len(work)
    yield "content_block_start", {"index": index, "content_block": {"type": "text", "text": ""}}, 0
    for text, tokens in turn.pieces():
        yield "content_block_delta", {"index": index, "delta": {"type": "text_delta", "text": text}}, tokens
    yield "content_block_stop", {"index": index}, 0
    if turn.tool:
        arguments = {"type": "input_json_delta", "partial_json": json.dumps(turn.tool[1])}
        yield "content_block_start", {"index": index + 1, "content_block": whole["content"][1] | {"input": {}}}, 0
        yield "content_block_delta", {"index": index + 1, "delta": arguments}, 0
        yield "content_block_stop", {"index": index + 1}, 0
    delta = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    yield "message_delta", {"delta": delta, "usage": _message_usage(turn) if turn.usage else None}, 0
    yield "message_stop", {}, 0


def _gemini_chunk(turn, text, shown, last):
    parts = [{"text": text}]
    if last and turn.tool:
        parts.append({"functionCall": {"name": turn.tool[0], "args": turn.tool[1]}})
    ending = {"finishReason": turn.reason("STOP", "STOP", "MAX_TOKENS")} if last else {}
    candidate = {"content": {"parts": parts, "role": "model"}, "index": 0} | ending
    usage = {
        "promptTokenCount": turn.input_tokens,
        "cachedContentTokenCount": turn.cached_tokens,
        "candidatesTokenCount": shown,
        "thoughtsTokenCount": turn.reasoning_tokens,
        "totalTokenCount": turn.input_tokens + shown + turn.reasoning_tokens,
        "serviceTier": turn.tier,
    }
    counts = {"usageMetadata": {name: count for name, count in usage.items() if count}} if turn.usage else {}
    return {"candidates": [candidate]} | counts | {"modelVersion": turn.model, "responseId": turn.id}


def gemini(turn, request):
    return _gemini_chunk(turn, turn.whole_text(), turn.output_tokens - turn.reasoning_tokens, last=True)


def gemini_stream(turn, request):
    shown = 0
    for text, tokens in turn.pieces():
        shown += tokens
        yield None, _gemini_chunk(turn, text, shown, last=False), tokens
    yield None, _gemini_chunk(turn, "", turn.output_tokens - turn.reasoning_tokens, last=True), 0


def error(api, status):
    message = f"The stand-in was told to fail with {status}."
    if api == "messages":
        return {"type": "error", "error": {"type": "api_error", "message": message}}
    if api == "gemini":
        return {"error": {"code": status, "message": message, "status": "INTERNAL"}}
    return {"error": {"message": message, "type": "server_error", "param": None, "code": None}}


def error_event(api):
    if api == "responses":  # flat, so that the SDK does not raise by itself
        return "error", {"type": "error", "code": "server_error", "message": "The stand-in failed.", "param": None}
    return "error" if api == "messages" else None, error(api, 500)


PLAIN = {shape.__name__: shape for shape in (chat, responses, compact, embeddings, images, messages, gemini)}
STREAMS = {
    "chat": chat_stream,
    "responses": responses_stream,
    "images": images_stream,
    "messages": messages_stream,
    "gemini": gemini_stream,
}
