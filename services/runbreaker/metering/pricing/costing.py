"""One call's money: the quote before it, and the bill after it, from its usage or else as an estimate."""

from collections.abc import Mapping
from copy import copy
from typing import Final

from msgspec.structs import replace

from runbreaker.metering.apis.api import Ask
from runbreaker.metering.apis.prompt import UNSEEN_TOKENS
from runbreaker.metering.pricing import estimates
from runbreaker.metering.pricing.billing import make_bill, printable
from runbreaker.metering.pricing.estimates import INPUT_ALLOWANCE, Seen
from runbreaker.metering.pricing.prices import PriceBook, undated
from runbreaker.metering.pricing.tariff import BATCH, STANDARD, Card, Tariff
from runbreaker.metering.providers.provider import Route
from runbreaker.metering.usage import Usage
from runbreaker.schemas.answers import Latest
from runbreaker.schemas.commands import Bill, Quote
from runbreaker.schemas.directory import Policy, Price
from runbreaker.schemas.fields import MAX_NAME
from runbreaker.schemas.money import MAX_AMOUNT, MAX_LIMIT, price_of

LEAST_OUTPUT: Final = 256
ASSUMED_SEARCHES: Final = 3
ASSUMED_IMAGE_TOKENS: Final = 2_520

_OUTPUT_MEDIA: Final = ("output_audio", "output_image", "output_video")


class Costing:
    """Prices one call, at the rates in force when it began."""

    __slots__ = (
        "_book",
        "_own",
        "_policy",
        "_route",
        "_sent",
        "_started",
        "ask",
        "latest",
        "limit",
        "strict",
        "tariff",
    )

    def __init__(self, ask: Ask, route: Route, book: PriceBook, own: Mapping[str, Price], policy: Policy) -> None:
        self.ask = ask
        self.limit = ask.limit  # the output limit that goes upstream
        self.strict = False
        self.latest: Latest | None = None  # the run's latest call on the same model
        self._route = route
        self._book = book
        self._own = own
        self._policy = policy
        self._started = self._sent = book.clock()
        self.tariff = book.find(route, ask.model, own, self._started) or self._stand_in(ask.model)

    def start(self, latest: Latest | None, *, strict: bool) -> None:
        """The call leaves now. What it spent waiting for its turn made no tokens."""
        self.latest, self.strict = latest, strict
        self._sent = self._book.clock()

    def elapsed(self) -> float:
        return max(0, self._book.clock() - self._sent)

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
        ask, limit, tokens = self.ask, self._output_limit(), estimates.size_of(self.ask) + INPUT_ALLOWANCE
        card = self._dearest_card(tariff, tokens)
        writes = card[ask.cache or "input"].nanos
        output_rate = card[self._output_unit(tariff)].nanos * ask.choices
        estimate = card.call_fee + tokens * max(card["input"].nanos, writes) + limit * output_rate
        if ask.audio:
            estimate += ask.audio * max(0, card["input_audio"].nanos - card["input"].nanos)
        if "audio_second" in tariff.rates:
            estimate += ask.seconds * card["audio_second"].nanos
        if ask.searches:
            estimate += ASSUMED_SEARCHES * card["web_search"].nanos
        if "output_image" in tariff.rates and not ask.draws:
            estimate += min(limit, ASSUMED_IMAGE_TOKENS) * card["output_image"].nanos * ask.choices
        return estimate

    def _with_ceiling(self, tariff: Tariff, estimate: int) -> Quote:
        ask, limit = self.ask, self._output_limit()
        tokens = estimates.most_input(ask)
        card = self._dearest_card(tariff, tokens)
        input_rate = max(card["input"].nanos, card[ask.cache or "input"].nanos, card["cache_read"].nanos)
        if ask.media:
            input_rate = max(input_rate, card["input_image"].nanos)
        output_rate = card[self._output_unit(tariff)].nanos
        for unit in _OUTPUT_MEDIA:
            if unit in tariff.rates and (self._route.provider.draws_unasked or unit == "output_image"):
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
        tariff = self._served_tariff(usage.model)
        return tariff is not None or self._is_stated(usage, tariff)

    def believes(self, usage: Usage, begun: bool) -> bool:
        """Many compatible servers fill their usage with zeros, which are true only where nothing was made."""
        if self.ask.seconds and not usage.fees and self._is_by_the_second():
            return self._is_stated(usage, self.tariff)
        if usage.input or usage.output or usage.others or usage.fees or not begun or (self.tariff and self.tariff.free):
            return True
        return (self.ask.trusts_zero and self._book.is_original(self._route)) or self._is_stated(usage, self.tariff)

    def bill(self, usage: Usage, code: str, request_size: int = 0) -> Bill:
        if self._route.upstream and usage.model != self.ask.model:  # a reply may name the deployment
            usage = replace(usage, model=self._book.model_of(self._route, usage.model, self._own))
        tariff = self._served_tariff(usage.model)
        if usage.stated and not self._is_stated(usage, tariff):
            usage = replace(usage, stated=0)
        if self.ask.window and usage.tier in ("", "auto", "default"):
            usage = replace(usage, tier=self.ask.window)
        priced = [(usage, self._card(tariff, usage))]
        for other in usage.others or ():
            name = other.model[:MAX_NAME]
            own = (
                (self._book.find(self._route, name, self._own, self._started) or self._stand_in(name))
                if name
                else tariff
            )
            if own is None and name:
                other, own = replace(other, doubt="model_not_priced"), tariff
            priced.append((other, self._card(own, other)))
        return make_bill(printable(usage.model or self.ask.model), priced, code, request_size)

    def estimate(self, partial: Usage | None, seen: Seen, code: str, *, only_seen: bool = False) -> Bill:
        """The bill for a call that gave no final usage. With only_seen, it allows for no output but what has come."""
        ask = self.ask
        usage = replace(partial, stated=0, waived=False) if partial else Usage(tier=ask.tier, us_only=ask.us_only)
        usage.doubt = "usage_missing"
        if not usage.input and not usage.others:
            self._guess_input(usage)
        elif ask.server_tools:
            usage.input += UNSEEN_TOKENS
        elif ask.tells_cache_last and not usage.cache_read and not self.strict:
            taken, cached = estimates.likely_input(ask, self.latest)
            usage.cache_read = min(cached, usage.input * cached // taken)
        if ask.searches and not usage.fees:
            usage.fees = {"web_search": ASSUMED_SEARCHES}
        if self._is_by_the_second() and not usage.fees:
            usage.fees = {"audio_second": ask.seconds}
        output = estimates.shown_output(seen) if only_seen else self._guess_output(usage.output, seen)
        usage.output = max(usage.output, output)
        if self.tariff and (unit := self._output_unit(self.tariff)) != "output":
            usage.modal = {**(usage.modal or {}), unit: usage.output}
        elif self.tariff and "output_image" in self.tariff.rates:
            drawn = self._output_limit() if self.strict else ASSUMED_IMAGE_TOKENS
            usage.modal = {"output_image": drawn * ask.choices, **(usage.modal or {})}
        return self.bill(usage, code)

    def overcharges(self, partial: Usage | None, seen: Seen) -> bool:
        """Whether the estimate that strict needs is far above what the call is likely to have cost."""
        if not self.strict:
            return False
        likely = copy(self)
        likely.strict = False
        return self.estimate(partial, seen, "").cost > estimates.AIM * likely.estimate(partial, seen, "").cost

    def _guess_input(self, usage: Usage) -> None:
        ask = self.ask
        usage.modal = {"input_audio": ask.audio}
        if self.strict:
            usage.input = estimates.most_input(ask)
            usage.modal["input_image"] = ask.media_most if ask.media else 0
        else:
            usage.input, usage.cache_read = estimates.likely_input(ask, self.latest)
        if ask.cache and self.tariff and self._writes_cost_more(self.tariff.card()):
            usage.cache_write = max(0, usage.input - usage.cache_read - ask.audio)
            usage.cache_write_long = usage.cache_write if ask.cache == "cache_write_long" else 0
        if usage.tier == "flex":  # it may have been served at the standard tier
            usage.tier = ""

    def _guess_output(self, reported: int, seen: Seen) -> int:
        ask, most = self.ask, self._output_limit() * self.ask.choices
        if ask.fixed_output is not None:
            return most
        if self.strict:
            return min(estimates.most_output(ask, seen, self.elapsed()) or most, most)
        likely = max(estimates.likely_output(ask, seen, self.latest), reported + estimates.OUTPUT_ALLOWANCE)
        if self.limit is None:  # the assumed limit bounds only what is guessed
            most = max(most, estimates.shown_output(seen) + estimates.OUTPUT_ALLOWANCE)
        return min(likely, most)

    def _stand_in(self, model: str) -> Tariff | None:
        """The price that the policy gives a model with none."""
        policy = self._policy
        nearest = policy.unpriced_models == "nearest" and self._book.nearest(self._route, model, self._started)
        return nearest or self._book.fallback(policy.fallback_price)

    def _is_stated(self, usage: Usage, tariff: Tariff | None) -> bool:
        return bool(usage.stated) and not (tariff and tariff.was_set) and self._book.states_cost(self._route)

    def _is_by_the_second(self) -> bool:
        return self.tariff is not None and "audio_second" in self.tariff.rates

    def _output_unit(self, tariff: Tariff) -> str:
        if self.ask.draws and "output_image" in tariff.rates:
            return "output_image"
        return "output_audio" if self.ask.speaks else "output"

    def _output_limit(self) -> int:
        if self.ask.fixed_output is not None:
            return self.ask.fixed_output
        if self.limit is not None:
            return self.limit
        return self.ask.default_limit or max(self._policy.assumed_output_tokens, self.ask.least_limit)

    def _dearest_card(self, tariff: Tariff, input_tokens: int) -> Card:
        """A call that asks for a cheaper tier may still be served at the standard one."""
        if self.ask.window == BATCH:
            return tariff.card(BATCH, input_tokens, self.ask.us_only)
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
        if tariff is not None and tariff.was_set and tariff.name != "*":
            return tariff
        listed = self._book.listed(self._route, served, self._started)
        if listed is not None and listed.doubt and tariff is not None and not tariff.doubt:
            return tariff
        return listed or tariff

    def _writes_cost_more(self, card: Card) -> bool:
        """OpenAI writes to its cache unasked, and charges only on models that list a rate. A guessed rate is none."""
        rate = card[self.ask.cache]
        unasked = self.ask.cache == "cache_write" and self._route.provider.caches_unasked
        return rate.nanos > card["input"].nanos and not (unasked and rate.guessed)

    def _card(self, tariff: Tariff | None, usage: Usage) -> Card | None:
        tier = BATCH if self.ask.window == BATCH else usage.tier
        return tariff.card(tier, usage.input, usage.us_only) if tariff else None
