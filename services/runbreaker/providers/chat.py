"""OpenAI's chat completions, which named upstreams speak too."""

from typing import Final

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from runbreaker.providers import prompt
from runbreaker.providers.api import Api, Ask, Reader
from runbreaker.providers.body import BodyDecoder, Choices, Limit, ModelName, fields_of, limit_of, with_added
from runbreaker.providers.openai import ERROR_EVENT, Details, with_details
from runbreaker.providers.steps_parts import conversation_of
from runbreaker.providers.usage import Count, Usage

_LIMITS: Final = ("max_completion_tokens", "max_tokens")
_ASK_FOR_USAGE: Final = {"stream_options": {"include_usage": True}}


class _StreamOptions(Struct, gc=False):
    include_usage: bool | None = None


class _Head(Struct, gc=False):
    model: ModelName
    stream: bool | None = None
    stream_options: _StreamOptions | UnsetType | None = UNSET
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    n: Choices | None = None
    service_tier: str | None = None
    audio: Raw = Raw()
    prediction: Raw = Raw()
    web_search_options: Raw = Raw()
    # OpenRouter's: other models that may answer, and tools that it runs itself.
    models: Raw = Raw()
    plugins: Raw = Raw()


class _Request(_Head, gc=False):
    messages: list[prompt.Part] | None = None
    tools: list[prompt.Tool] | None = None
    functions: Raw = Raw()


_decode_request: Final = BodyDecoder(_Head, _Request)


def _read(body: bytes, _: str) -> Ask:
    request = _decode_request(body)
    ask = Ask(request.model, len(body), cache="cache_write", tier=request.service_tier or "")
    ask.limit = limit_of(request.max_completion_tokens, request.max_tokens)
    ask.choices = int(request.n or 1)
    if request.stream:
        ask.stream = True
        options = request.stream_options
        ask.hide_usage = not (options and options.include_usage)
        ask.variant = "no stream_options" if options is UNSET else ""
    if isinstance(request, _Request):
        prompt.survey(ask, "messages", request.messages)
        ask.conversation = conversation_of(request.messages)
        if request.tools or request.functions:
            ask.media_most += prompt.TOOLS_MOST
        for tool in request.tools or ():
            if tool.type not in (None, "function", "custom"):
                prompt.add_server_tool(ask, f"tools[].{tool.type}", searches=False)
    else:
        prompt.leave_unbounded(ask, "messages")
    if request.audio:
        ask.speaks = prompt.is_set(request.audio)
    if request.web_search_options and prompt.is_set(request.web_search_options):
        prompt.add_server_tool(ask, "web_search_options", searches=True)
    elif "-search-" in ask.model or ask.model.endswith(":online"):
        prompt.add_server_tool(ask, "model", searches=True)
    if request.prediction or request.models or request.plugins:
        for field in ("prediction", "models", "plugins"):
            if prompt.is_set(getattr(request, field)):
                prompt.leave_unbounded(ask, field)
    return ask


def _rewrite(body: bytes, ask: Ask, limit: int | None, older_name: bool) -> bytes:
    if limit is None and ask.variant:
        return with_added(body, _ASK_FOR_USAGE)
    fields = fields_of(body)
    if ask.hide_usage:
        fields["stream_options"] = fields_of(fields.get("stream_options")) | {"include_usage": True}
    if limit is not None:
        named = [name for name in _LIMITS if name in fields and prompt.is_set(fields[name])]
        fields.update(dict.fromkeys(named or [_LIMITS[older_name]], limit))
    return msgspec.json.encode(fields)


class _Tokens(Struct, gc=False):
    prompt_tokens: Count
    completion_tokens: Count
    total_tokens: Count | None = None
    prompt_tokens_details: Details | None = None
    completion_tokens_details: Details | None = None


class _Reply(Struct, gc=False):
    model: str | None = None
    service_tier: str | None = None
    usage: Raw = Raw(b"null")
    choices: list[Raw] | None = None


_decode_reply: Final = msgspec.json.Decoder(_Reply, strict=False).decode
_decode_tokens: Final = msgspec.json.Decoder(_Tokens, strict=False).decode


class _Reader(Reader):
    markers = (b'"prompt_tokens"',)
    closing = b"[DONE]"
    __slots__ = ()

    def whole(self, body: bytes) -> None:
        self._take(_decode_reply(body))
        self.counted = True

    def event(self, data: bytes) -> bool:
        chunk = _decode_reply(data)
        self._take(chunk)
        # Some servers put usage on chunks with content, which the caller needs and which may not be the last.
        if chunk.choices or not prompt.is_set(chunk.usage):
            return False
        self.counted = self.finished = True
        return self.ask.hide_usage

    def last(self, data: bytes) -> None:
        if data == b"[DONE]":
            self.counted = self.finished = True

    def _take(self, reply: _Reply) -> None:
        try:
            tokens = _decode_tokens(reply.usage)
        except msgspec.ValidationError:
            self.usage = None
            return
        # Some compatible servers count reasoning in the total alone.
        output = max(tokens.completion_tokens, (tokens.total_tokens or 0) - tokens.prompt_tokens)
        usage = Usage(reply.model or "", reply.service_tier or "", tokens.prompt_tokens, output)
        self.usage = with_details(usage, tokens.prompt_tokens_details, tokens.completion_tokens_details)
        if self.ask.searches:
            usage.fees = {"web_search": 1}
            usage.doubt = "searches_not_reported"


CHAT: Final = Api(_read, _Reader, ERROR_EVENT, _rewrite)
