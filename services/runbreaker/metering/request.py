"""A request with its price: its quote, the body to send, and its reply's meter. The edge needs no more of any API."""

import re
from collections.abc import Mapping
from typing import Final

from runbreaker.metering.apis.api import Ask
from runbreaker.metering.apis.responses import RESPONSES
from runbreaker.metering.meters.choice import meter_for, needs_first_bytes
from runbreaker.metering.meters.meter import HEADROOM, Meter
from runbreaker.metering.pricing.billing import printable
from runbreaker.metering.pricing.costing import Costing
from runbreaker.metering.pricing.estimates import Seen, digits_in, may_reason
from runbreaker.metering.pricing.prices import PriceBook
from runbreaker.metering.pricing.tariff import BATCH, WINDOWS
from runbreaker.metering.providers.provider import Route
from runbreaker.metering.steps.conversation import Conversation
from runbreaker.metering.steps.reply import KeptReply
from runbreaker.metering.wire.body import UNREADABLE, InvalidBodyError, invalid
from runbreaker.schemas.answers import Latest, Stored
from runbreaker.schemas.commands import Bill
from runbreaker.schemas.directory import Policy, Price

__all__ = ["InvalidBodyError", "Meter", "PricedRequest", "fetch_meter"]

_MAP_ADVICE: Final = " If it is a deployment or a profile, the operator names its model in the upstream's `models`."
_is_openai_model: Final = re.compile(r"o\d|gpt-\d").match


class PricedRequest:
    """Raises InvalidBodyError. own is the organization's own prices. With batch, it is one of a batch's requests."""

    __slots__ = ("_api", "_body", "_book", "_costing", "_route", "limit_changed", "model", "priced", "quote", "stream")

    def __init__(
        self,
        route: Route,
        body: bytes,
        book: PriceBook,
        own: Mapping[str, Price],
        policy: Policy,
        *,
        batch: bool = False,
    ) -> None:
        if route.api is None:
            raise TypeError(f"{route.path} is not a metered route")
        named = route.model and book.model_of(route, route.model, own)
        ask = route.api.read(body, named)
        ask.model = named or book.model_of(route, ask.model, own)
        ask.tier = ask.tier or route.tier
        ask.window = ask.window if ask.window in WINDOWS else ""
        if batch:
            ask.window = BATCH
            if ask.limit is None and ask.fixed_output is None:  # it cannot be given one
                ask.unbounded = ask.unbounded or "no output limit"
        if ask.negative_limit and not route.upstream:
            raise InvalidBodyError(
                f"Only a named upstream takes a limit below 0, as this body has at `{ask.negative_limit}`."
            )
        ask.digits = digits_in(body)
        ask.hide_usage = ask.hide_usage and book.takes_stream_options(route)
        self._api = route.api
        self._route = route
        self._book = book
        self._body = body
        self._costing = Costing(ask, route, book, own, policy)
        self.model = printable(ask.model)
        self.stream = ask.stream
        self.priced = self._costing.tariff is not None
        self.quote = self._costing.quote()
        self.limit_changed = False

    def take_conversation(self) -> Conversation | None:
        """The request's messages. Call it once, and soon: until then they stay in memory beside the body."""
        ask = self._costing.ask
        conversation, ask.conversation = ask.conversation, None
        return conversation

    def unpriced_message(self) -> str:
        if not self.model:
            return "This request names no model, so it has no price. Name one, or set fallback_price in the policy."
        return (
            f"The model {self.model!r} has no price, so no budget can hold it and it was not called. Give it one with "
            f"PUT /api/v1/prices/{self.model} on the console, or set unpriced_models or fallback_price in the policy."
            + (_MAP_ADVICE if self._route.provider.cloud else "")
        )

    @property
    def content_type(self) -> str:
        """How the body was read, which is how the provider must read it."""
        return self._costing.ask.content_type

    @property
    def window(self) -> str:
        """How long a background response may wait for its discount, such as 8h."""
        return self._costing.ask.window

    @property
    def input_unknown(self) -> bool:
        """Whether input is kept at the provider, and no earlier call tells how long it is."""
        ask, latest = self._costing.ask, self._costing.latest
        return ask.refers and (latest is None or (not ask.continues and latest.request_size < ask.media))

    @property
    def must_show_reasoning(self) -> bool:
        """Whether strict answers for reasoning that only the usage tells."""
        return self._costing.strict and may_reason(self._costing.ask)

    def upstream_body(self, output_limit: int | None = None, latest: Latest | None = None) -> bytes:
        """The body to send, given the limit that strict mode granted. Call it once: the body is then let go.

        This too may raise InvalidBodyError, since a change reads parts of the body that were skipped before.
        """
        body, self._body = self._body, b""
        self._costing.start(latest, strict=output_limit is not None)
        ask, rewrite = self._costing.ask, self._api.rewrite
        if rewrite is None:
            return body
        if output_limit is not None and self.quote.output_limit and (ask.limit is None or output_limit < ask.limit):
            self._costing.limit = output_limit
            self.limit_changed = True
        elif ask.hide_usage:
            output_limit = None
        else:
            return body
        try:
            return rewrite(body, ask, output_limit, self._knows_only_max_tokens())
        except UNREADABLE as error:
            raise invalid(body, error) from None

    def meter(self, content_type: str, first: bytes = b"", kept_reply: KeptReply | None = None) -> Meter:
        """The meter for a reply with a 2xx status. Give its first bytes where is_unlabelled says so."""
        meter = meter_for(self._route, content_type, first)(self._api, self._costing)
        meter.kept_reply = kept_reply
        return meter

    def is_unlabelled(self, content_type: str) -> bool:
        return self.stream and needs_first_bytes(self._route, content_type)

    def lost(self, code: str) -> Bill:
        """The bill for a request that left and got no reply."""
        return self._costing.estimate(None, Seen(hidden_seconds=self._costing.elapsed()), code)

    def forecast(self) -> int:
        """What the call is likely to have cost a little later, if it still has no reply then."""
        return self._costing.estimate(None, Seen(hidden_seconds=self._costing.elapsed() * HEADROOM), "").cost

    def unbilled(self, code: str) -> Bill:
        """The bill for a call that cost nothing, such as one answered with an error status."""
        return Bill(0, model=self.model, code=printable(code))

    def _knows_only_max_tokens(self) -> bool:
        # OpenAI's newer models refuse max_tokens, while some compatible servers ignore max_completion_tokens.
        if not self._route.upstream:
            return False
        return self._book.list_of(self._route) not in ("openai", "azure") and not _is_openai_model(self.model)


def fetch_meter(
    content_type: str,
    route: Route,
    book: PriceBook,
    own: Mapping[str, Price],
    policy: Policy,
    first: bytes = b"",
    asked: Stored | None = None,
) -> Meter:
    """The meter for a fetched or cancelled response, given what it asked for. If it settles, its bill is its cost."""
    ask = Ask(asked.model if asked else "", 0, window=asked.tier if asked else "", trusts_zero=True)
    return meter_for(route, content_type, first)(RESPONSES, Costing(ask, route, book, own, policy))
