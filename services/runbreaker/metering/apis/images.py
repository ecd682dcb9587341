"""OpenAI's image generation and edits, billed by the tokens that the reply reports."""

import re
from typing import Final

import msgspec
from msgspec import Raw, Struct

from runbreaker.metering.apis import prompt
from runbreaker.metering.apis.api import Api, Ask, Reader
from runbreaker.metering.apis.openai import Tokens, named_error_event
from runbreaker.metering.usage import Count, Usage
from runbreaker.metering.wire.body import BodyDecoder, Choices, ModelName
from runbreaker.metering.wire.forms import is_form, read_form

UNKNOWN_IMAGE_TOKENS: Final = 8_000
MOST_IMAGE_TOKENS: Final = 32_000

# The gpt-image-1 family has three sizes, so its largest image at each quality is known. Later models take any size.
_MOST_TOKENS: Final = {"low": 1_000, "medium": 2_500}
_PARTIAL_IMAGE_TOKENS: Final = 100


class _Request(Struct, gc=False):
    model: ModelName | None = None
    stream: bool | None = None
    n: Choices | None = None
    partial_images: Choices | None = None
    quality: str | None = None
    output_format: str | None = None


class _Edit(_Request, gc=False):
    # Either names earlier images, which the provider keeps.
    previous_request_id: str | None = None
    encrypted_edit_state: str | None = None


class _Source(Struct, gc=False):
    image_url: Raw = Raw()


class _JsonEdit(_Edit, gc=False):
    images: list[_Source] | None = None
    mask: _Source | None = None


class _Tokens(Tokens, gc=False):
    """xAI states a cost and counts nothing."""

    input_tokens: Count = 0
    output_tokens: Count = 0


class _Authoring(Struct, gc=False):
    """The text model that turns an image into SVG."""

    input_tokens: Count
    output_tokens: Count
    model: str | None = None


class _Reply(Struct, gc=False):
    model: str | None = None
    usage: _Tokens | None = None
    svg_usage: _Authoring | None = None


_decode_request: Final = BodyDecoder(_Request)
_decode_edit: Final = BodyDecoder(_Edit, _JsonEdit)
_decode_reply: Final = msgspec.json.Decoder(_Reply, strict=False).decode


def _read(body: bytes, model: str) -> Ask:
    return _ask(_decode_request(body), len(body), model)


def _read_edit(body: bytes, model: str) -> Ask:
    if is_form(body):
        form = read_form(body)
        request = form.fields(_Edit)
        ask = _ask(request, len(body), model)
        ask.content_type = form.content_type
        sizes = [len(image) for name in ("image", "mask", "markup") for image in form.named(name)]
        sizes += [0] * len(form.named("images"))
    else:
        request = _decode_edit(body)
        ask, sizes = _ask(request, len(body), model), [0]
        if isinstance(request, _JsonEdit):
            sources = [*(request.images or ()), *([request.mask] if request.mask else ())]
            sizes = [prompt.data_url_bytes(source.image_url) for source in sources]
    for size in sizes:
        prompt.add_media(ask, "image", size, "images")
    for field in ("previous_request_id", "encrypted_edit_state"):
        if getattr(request, field):
            prompt.add_media(ask, "image", 0, field)
    return ask


def image_tokens(model: str, quality: str | None) -> int:
    return (
        _MOST_TOKENS.get(quality or "", UNKNOWN_IMAGE_TOKENS)
        if model.startswith("gpt-image-1")
        else UNKNOWN_IMAGE_TOKENS
    )


def _ask(request: _Request, size: int, model: str) -> Ask:
    ask = Ask(model or request.model or "", size, bool(request.stream), choices=int(request.n or 1), draws=True)
    ask.fixed_output = image_tokens(ask.model, request.quality)
    ask.watchable = False
    if not ask.model.startswith("gpt-image-1"):
        ask.unbounded, ask.margin = "size", MOST_IMAGE_TOKENS // UNKNOWN_IMAGE_TOKENS
    if request.output_format in ("svg", "gif"):  # a second model's work, or many frames
        ask.unbounded, ask.margin = "output_format", ask.margin * prompt.LOOP_RUNS
    ask.fixed_output += int(request.partial_images or 0) * _PARTIAL_IMAGE_TOKENS
    return ask


class _Reader(Reader):
    markers = (b'.completed"',)
    closing = markers[0]
    output_pattern = re.compile(rb'"(?:b64_json|url)"|"data":\s*\[\s*\{')
    __slots__ = ("_images",)

    def __init__(self, ask: Ask) -> None:
        super().__init__(ask)
        self._images = 0

    def whole(self, body: bytes) -> None:
        self.usage = _usage(_decode_reply(body))
        self.counted = True

    def event(self, data: bytes) -> bool:
        usage = _usage(_decode_reply(data))
        self._images += 1
        self.finished = self._images >= self.ask.choices
        if usage is not None:
            if self.usage is None:
                self.usage = usage
            else:
                usage.model = ""
                self.usage.others = [*(self.usage.others or ()), usage]
            self.counted = self.finished
        return False


def _usage(reply: _Reply) -> Usage | None:
    if reply.usage is None:
        return None
    usage = reply.usage.drawing(reply.model)
    if svg := reply.svg_usage:
        usage.others = [Usage(svg.model or "", input=svg.input_tokens, output=svg.output_tokens)]
    return usage


IMAGES: Final = Api(_read, _Reader, named_error_event)
IMAGE_EDITS: Final = Api(_read_edit, _Reader, IMAGES.error_event)
