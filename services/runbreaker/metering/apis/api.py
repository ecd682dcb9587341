"""What each API's module provides: it reads a request, rewrites it, and folds usage out of the reply."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

from msgspec import Struct

from runbreaker.metering.pricing.usage import Usage
from runbreaker.metering.steps.conversation import Conversation


class Ask(Struct, gc=False):
    """What a request asks for, as far as its cost goes.

    text is the body's bytes less inline media. media and media_most are the estimate and the ceiling, in tokens, for
    input that those bytes do not show; audio is the part of media that is sound. limit binds each of the choices, and
    fixed_output stands in for it in an API that has none. cache is the dearest kind of cache write that may occur.
    continues says that the provider keeps the conversation so far, and window how long a background call may take.
    """

    model: str
    text: int
    stream: bool = False
    media: int = 0
    media_most: int = 0
    audio: int = 0
    seconds: int = 0  # of sound to be transcribed
    limit: int | None = None
    default_limit: int | None = None  # the API's own, where the request sets none
    least_limit: int = 1
    fixed_output: int | None = None
    choices: int = 1
    tier: str = ""
    us_only: bool = False
    cache: str = ""
    cached: bool = True  # the provider may read its prompt from a cache
    tells_cache_last: bool = False  # a stream's early usage does not say what was read from it
    continues: bool = False
    refers: bool = False  # to input of any length that is not in the body, as such a conversation or a file is
    digits: float = 0
    reasons: bool = False
    speaks: bool = False
    draws: bool = False
    searches: bool = False
    server_tools: bool = False
    unbounded: str = ""
    hide_usage: bool = False
    trusts_zero: bool = False  # from its own provider, this API's usage is true even if it is all zeros
    background: bool = False
    window: str = ""
    negative_limit: str = ""  # a field that lifts the limit in the way of some local servers
    content_type: str = "application/json"
    variant: str = ""  # something that only this request's own API module understands
    conversation: Conversation | None = None


class Reader:
    """Folds one reply. Its methods may raise msgspec's errors on a reply that is not as the API describes."""

    # Only events that contain one of these are given to event().
    markers: ClassVar[tuple[bytes, ...]] = ()
    # Something that the event which closes a stream always contains, where the API has such an event.
    closing: ClassVar[bytes] = b""
    # What an event needs, besides an error object, for the API's SDK to raise on it.
    error_sign: ClassVar[bytes] = b""

    # Found in a reply or an event once the model has made something. Until then, an error is not billed.
    output_sign: ClassVar[re.Pattern[bytes]] = re.compile(b"")
    # Finds the provider's own name for the reply.
    id_sign: ClassVar[re.Pattern[bytes]] = re.compile(rb'"id":\s*"((?!call_)[\w.:-]{1,200})"')

    __slots__ = ("answered", "ask", "begun", "code", "counted", "finished", "hidden", "pending_id", "usage")

    def __init__(self, ask: Ask) -> None:
        self.ask = ask
        self.usage: Usage | None = None
        self.counted = False  # usage is the provider's last word, not a running total
        self.finished = False
        self.pending_id = ""
        self.begun = False  # output_sign has been found
        self.hidden = True  # the model may be making tokens that no event shows
        self.answered = False  # a caller may have all that it wants, with only the usage to come
        self.code = ""  # for the receipt, if the reply says that the call did not end well

    def see_headers(self, headers: Mapping[str, str]) -> None:
        """Take in the reply's headers, before its body."""

    def whole(self, body: bytes) -> None:
        """Take in a reply that is not a stream."""
        raise NotImplementedError

    def event(self, data: bytes) -> bool:
        """Take in a marked event. True hides it from the caller."""
        return False

    def residue(self, data: bytes) -> bytes:
        """The event that the caller gets in place of a hidden one, if any."""
        return b""

    def watch(self, events: bytes) -> None:
        """Glance at every event, in order and many at once, to keep hidden and answered true. It must be quick."""

    def last(self, data: bytes) -> None:
        """Take in the last event so far, marked or not. It may be given more than once."""

    def ended(self) -> None:
        """The provider closed the stream in good order, after a whole event."""


@dataclass(frozen=True, slots=True)
class Api:
    """read takes the body and the model named in the path, if any.

    rewrite takes the body, what read made of it, a new output limit or None, and whether the upstream knows only the
    older name of that limit. error_event is an event that makes the API's SDK raise, given the message as JSON.
    """

    read: Callable[[bytes, str], Ask]
    reader: Callable[[Ask], Reader]
    error_event: bytes
    rewrite: Callable[[bytes, Ask, int | None, bool], bytes] | None = None
