"""Decides whether a reply is a stream, and so which meter reads it."""

import re
from typing import Final

from runbreaker.metering.meters.eventstream import FrameMeter
from runbreaker.metering.meters.meter import Meter
from runbreaker.metering.meters.streams import ArrayMeter, EventMeter
from runbreaker.metering.providers.provider import Route

_opens_an_event: Final = re.compile(rb"(?:\xef\xbb\xbf)?\s*[:deir]").match  # a comment, data, event, id or retry
_METERS: Final = {"": Meter, "array": ArrayMeter, "aws": FrameMeter}


def needs_first_bytes(route: Route, content_type: str) -> bool:
    """Whether a reply that may be a stream fails to say so in its header, as those of some servers do."""
    kind = content_type.lower()
    return "stream" not in kind.replace("octet-stream", "") and not (route.framing and "json" in kind)


def meter_for(route: Route, content_type: str, first: bytes) -> type[Meter]:
    return EventMeter if "event-stream" in content_type.lower() or _opens_an_event(first) else _METERS[route.framing]
