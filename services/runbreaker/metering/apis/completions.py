"""OpenAI's legacy completions. Their replies are read as a chat's are."""

from typing import Final

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from runbreaker.metering.apis import chat, prompt
from runbreaker.metering.apis.api import Api, Ask
from runbreaker.metering.apis.chat_reply import ChatReader
from runbreaker.metering.apis.openai import error_event
from runbreaker.metering.wire.body import MOST_FIELDS, BodyDecoder, Choices, LimitOrNone, ModelName, is_set, limit_of

_DEFAULT_LIMIT: Final = 16


class _Request(Struct, gc=False):
    model: ModelName
    prompt: Raw = Raw()
    stream: bool | None = None
    stream_options: chat.StreamOptions | UnsetType | None = UNSET
    max_tokens: LimitOrNone | UnsetType | None = UNSET
    n: Choices | None = None
    best_of: Choices | None = None
    n_predict: Raw = Raw()


_decode_request: Final = BodyDecoder(_Request)
_decode_prompts: Final = msgspec.json.Decoder(list[Raw]).decode


def _read(body: bytes, _: str) -> Ask:
    request = _decode_request(body)
    ask = Ask(request.model, len(body))
    if request.max_tokens is UNSET:
        ask.default_limit = _DEFAULT_LIMIT
    else:
        ask.limit = limit_of(request.max_tokens)
        ask.negative_limit = "max_tokens" if (request.max_tokens or 0) < 0 else ""
    if request.stream:
        chat.ask_for_usage(ask, request.stream_options)
    if is_set(request.n_predict):
        prompt.lift_limit(ask, "n_predict")
    # Every candidate is billed, for each prompt, whether or not it is returned.
    ask.choices = int(max(request.n or 1, request.best_of or 1)) * _count(request.prompt)
    ask.watchable = (request.best_of or 1) <= (request.n or 1)
    return ask


def _count(prompts: Raw) -> int:
    """A list of numbers is one prompt, as token ids."""
    text = bytes(prompts)
    if not text.startswith(b"[") or not text[1:].lstrip().startswith((b'"', b"[")):
        return 1
    commas = text.count(b",")
    return commas + 1 if commas > MOST_FIELDS else len(_decode_prompts(text))


def _rewrite(body: bytes, ask: Ask, limit: int | None, older_name: bool) -> bytes:
    return chat.rewrite(body, ask, limit, True)


COMPLETIONS: Final = Api(_read, ChatReader, error_event, _rewrite)
