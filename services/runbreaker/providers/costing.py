"""One call's money: the quote before it, and the bill after it, from its usage or else as an estimate."""

from collections.abc import Mapping
from typing import Final

from msgspec.structs import replace

from runbreaker.providers.api import Ask
from runbreaker.providers.billing import make_bill, printable
from runbreaker.providers.prices import PriceBook, undated
from runbreaker.providers.prompt import UNSEEN_TOKENS
from runbreaker.providers.provider import Route
from runbreaker.providers.tariff import STANDARD, Card, Tariff
from runbreaker.providers.usage import Usage
from runbreaker.schemas.commands import Bill, Quote
from runbreaker.schemas.directory import Policy, Price
from runbreaker.schemas.fields import MAX_NAME
from runbreaker.schemas.money import MAX_AMOUNT, MAX_LIMIT, price_of

BYTES_A_TOKEN: Final = 3
# For what the provider adds to a prompt, and for short text that packs badly.
INPUT_ALLOWANCE: Final = 1_024
# No token is shorter than a byte, and the JSON around a message outweighs its framing. This covers the call's own.
CEILING_ALLOWANCE: Final = 128
LEAST_OUTPUT: Final = 256
ASSUMED_SEARCHES: Final = 3
ASSUMED_IMAGE_TOKENS: Final = 2_520
# A stream does not show reasoning, nor what was made after the last event that arrived.
TOKENS_A_SECOND: Final = 200
OUTPUT_ALLOWANCE: Final = 512

_OUTPUT_MEDIA: Final = ("output_audio", "output_image", "output_video")


class Costing:
    """Prices are those at the call's start. limit is the output limit that went upstream, if any did."""

    __slots__ = ("_book", "_own", "_policy", "_route", "_started", "ask", "limit", "tariff")

    def __init__(self, ask: Ask, route: Route, book: PriceBook, own: Mapping[str, Price], policy: Policy) -> None:
        self.ask = ask
        self.limit = ask.limit
        self._route = route
        self._book = book
        self._own = own
        self._policy = policy
        self._started = book.clock()
        self.tariff = book.find(route, ask.model, own, self._started) or book.fallback(policy.fallback_price)

    def quote(self) -> Quote:
        ask, tariff = self.ask, self.tariff
        if tariff is None:
            return Quote(0, unbounded="model")
        if tariff.free:
            return Quote(0, free=True)
        estimate = min(price_of(1, self._likely_cost(tariff)), MAX_AMOUNT)
        if ask.unbounded:
            return Quote(estimate, unbounded=printable(ask.unbounded))
        return self._with_ceiling(tariff, estimate)

    def _likely_cost(self, tariff: Tariff) -> int:
        """In millionths of a nano-dollar, as a count times a rate is."""
        ask, limit, tokens = self.ask, self._output_limit(), self._input_estimate()
        card = self._dearest_card(tariff, tokens)
        writes = card[ask.cache or "input"].nanos
        output_rate = card["output_audio" if ask.speaks else "output"].nanos * ask.choices
        estimate = card.call_fee + tokens * max(card["input"].nanos, writes) + limit * output_rate
        if ask.audio:
            estimate += ask.audio * max(0, card["input_audio"].nanos - card["input"].nanos)
        if ask.searches:
            estimate += ASSUMED_SEARCHES * card["web_search"].nanos
        if "output_image" in tariff.rates:
            estimate += min(limit, ASSUMED_IMAGE_TOKENS) * card["output_image"].nanos * ask.choices
        return estimate

    def _with_ceiling(self, tariff: Tariff, estimate: int) -> Quote:
        ask, limit = self.ask, self._output_limit()
        # Never below the estimate, whose allowance covers a system prompt that the provider adds to a short request.
        tokens = max(ask.text + CEILING_ALLOWANCE, self._text_estimate()) + ask.media_most
        card = self._dearest_card(tariff, tokens)
        input_rate = max(card["input"].nanos, card[ask.cache or "input"].nanos, card["cache_read"].nanos)
        if ask.media:
            input_rate = max(input_rate, card["input_image"].nanos)
        output_rate = card["output_audio" if ask.speaks else "output"].nanos
        for unit in _OUTPUT_MEDIA:
            if unit in tariff.rates and self._route.provider.draws_unasked:
                output_rate = max(output_rate, card[unit].nanos)
        output_rate *= ask.choices
        ceiling = card.call_fee + tokens * input_rate
        if ask.fixed_output is not None:
            ceiling += limit * output_rate
            output_rate = limit = 0
        if output_rate > MAX_LIMIT or ceiling > MAX_AMOUNT * 1_000_000:
            return Quote(estimate, unbounded="model")
        least = min(limit, max(LEAST_OUTPUT, ask.least_limit))
        return Quote(estimate, price_of(1, ceiling), output_rate, limit, least)

    def can_price(self, usage: Usage) -> bool:
        return self._served_tariff(usage.model) is not None

    def bill(self, usage: Usage, code: str) -> Bill:
        tariff = self._served_tariff(usage.model)
        priced = [(usage, self._card(tariff, usage))]
        for other in usage.others or ():
            own = (
                self._book.find(self._route, other.model[:MAX_NAME], self._own, self._started)
                if other.model
                else tariff
            )
            if own is None and other.model:
                other = replace(other, doubt="model_not_priced")
                own = self._book.fallback(self._policy.fallback_price) or tariff
            priced.append((other, self._card(own, other)))
        return make_bill(printable(usage.model or self.ask.model), priced, code)

    def estimate(self, partial: Usage | None, output_seen: int | None, code: str) -> Bill:
        """The bill for a call that gave no final usage. output_seen is None where nothing shows how far it got."""
        ask = self.ask
        usage = replace(partial) if partial else Usage(tier=ask.tier, us_only=ask.us_only)
        usage.doubt = "usage_missing"
        if not usage.input and not usage.others:
            usage.input = self._input_estimate()
            usage.modal = {"input_audio": ask.audio}
            if ask.cache and self.tariff and self._writes_cost_more(self.tariff.card()):
                usage.cache_write = usage.input - ask.audio
                usage.cache_write_long = usage.cache_write if ask.cache == "cache_write_long" else 0
            if usage.tier == "flex":  # it may have been served at the standard tier
                usage.tier = ""
        elif ask.server_tools:
            usage.input += UNSEEN_TOKENS
        if ask.searches and not usage.fees:
            usage.fees = {"web_search": ASSUMED_SEARCHES}

        most = self._output_limit() * ask.choices
        if output_seen is None or ask.fixed_output is not None:
            output = most
        else:
            unseen = int(max(0, self._book.clock() - self._started) * TOKENS_A_SECOND) * ask.choices
            output = min(max(output_seen, usage.output, unseen) + OUTPUT_ALLOWANCE, most)
            if self.limit is None:
                output = max(output, output_seen)
        usage.output = max(usage.output, output)
        if ask.speaks:
            usage.modal = {**(usage.modal or {}), "output_audio": usage.output}
        elif self.tariff and "output_image" in self.tariff.rates:
            usage.modal = {"output_image": ASSUMED_IMAGE_TOKENS * ask.choices, **(usage.modal or {})}
        return self.bill(usage, code)

    def _input_estimate(self) -> int:
        return self._text_estimate() + self.ask.media

    def _text_estimate(self) -> int:
        return -(-self.ask.text // BYTES_A_TOKEN) + INPUT_ALLOWANCE

    def _output_limit(self) -> int:
        if self.ask.fixed_output is not None:
            return self.ask.fixed_output
        return max(self._policy.assumed_output_tokens, self.ask.least_limit) if self.limit is None else self.limit

    def _dearest_card(self, tariff: Tariff, input_tokens: int) -> Card:
        """A call that asks for a cheaper tier may still be served at the standard one."""
        card = tariff.card(self.ask.tier, input_tokens, self.ask.us_only)
        if card.tier == STANDARD:
            return card
        standard = tariff.card("", input_tokens, self.ask.us_only)
        return max(card, standard, key=lambda card: card["output"].nanos)

    def _served_tariff(self, served: str) -> Tariff | None:
        """The reply's model decides, unless only the requested name has a price, or one that someone set."""
        asked, tariff = self.ask.model, self.tariff
        if not served or served == asked:
            return tariff
        served = served[:MAX_NAME]
        own = self._book.set_price(self._route, served, self._own, self._started)
        if own is not None and (own.name == served or undated(served) != undated(asked)):
            return own
        if tariff is not None and tariff.source in ("organization", "upstream") and tariff.name != "*":
            return tariff
        listed = self._book.listed(self._route, served, self._started)
        if listed is not None and listed.doubt and tariff is not None and not tariff.doubt:
            return tariff
        return listed or tariff

    def _writes_cost_more(self, card: Card) -> bool:
        """OpenAI's models write unasked, but only a few charge for it: there, a guessed rate is no sign of one."""
        rate = card[self.ask.cache]
        unasked = self.ask.cache == "cache_write" and self._route.provider.caches_unasked
        return rate.nanos > card["input"].nanos and not (unasked and rate.guessed)

    @staticmethod
    def _card(tariff: Tariff | None, usage: Usage) -> Card | None:
        return tariff.card(usage.tier, usage.input, usage.us_only) if tariff else None
