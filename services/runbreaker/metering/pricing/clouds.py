"""Corrects a listed price for the region and the tier in which a cloud serves the model, from our table."""

import re
from functools import cache
from typing import Final

from runbreaker.metering.pricing.listing import AWS_GEOGRAPHY, bare_id
from runbreaker.metering.pricing.model_table import TierShares, plain_name, table
from runbreaker.metering.pricing.tariff import Rates, Tariff, is_tokens

ROUTER: Final = "azure/model-router"
# The router does not say beforehand which model will answer, so a call is held as the dearest that it offers.
DEAREST_ROUTED: Final = "claude-opus-4-1"
_UNLISTED_REGION: Final = "region_not_listed"
# Bedrock's prices with no region are those of these.
_HOME_REGIONS: Final = ("us-east-1", "us-east-2", "us-west-2")

is_router: Final = re.compile(r"model[-_]router(?:-[\d-]+)?").fullmatch
_region_in_arn: Final = re.compile(r"arn:[\w-]+:bedrock:([\w-]+):").match


def on_bedrock(listed: Tariff | None, model: str, region: str) -> Tariff | None:
    """The rate follows the region that is called, whatever the id's prefix, unless that is `global`."""
    name = bare_id(model)
    base = AWS_GEOGRAPHY.sub("", name)
    geography = name.removesuffix(base).rstrip(".")
    region = region or (arn[1] if (arn := _region_in_arn(model)) else "")
    ids = [name] if geography == "global" else [name, base]
    entries = [entry for each in ids if (entry := table().bedrock.get(each))]
    shares = {tier: units for entry in reversed(entries) for tier, units in entry.tiers.items()}
    own = table().bedrock.get(name)
    own_rates = own.rates_in("") if own else None
    if geography == "us-gov" and own_rates:
        return _from_table(name, own_rates, shares)
    if region and (rates := next(filter(None, (entry.rates_in(region) for entry in entries)), None)):
        return _from_table(f"{region}/{name}", rates, shares)

    # The prices of some models differ by region, and then a region that is not listed is a guess.
    varies = any(
        len({rates["input"] for regions, rates in entry.regions if any("gov" not in each for each in regions)}) > 1
        for entry in entries
    )
    home = region in _HOME_REGIONS if region else geography == "us"
    doubt = _UNLISTED_REGION if (varies and not home) or "gov" in region + geography else ""
    if listed is not None and not (doubt and geography and own_rates):
        return _adjusted(listed, shares, 1000, doubt)
    rates = next(filter(None, (entry.rates_in("") for entry in entries)), None)
    if rates is None and entries:  # it is listed only in other regions
        rates, doubt = (
            max((rates for _, rates in entries[0].regions), key=lambda rates: rates["input"]),
            _UNLISTED_REGION,
        )
    return _from_table(name, rates, shares, doubt) if rates else None


def at_google(listed: Tariff | None, model: str, region: str) -> Tariff | None:
    """`region` is Vertex's location, and empty for the Gemini API."""
    if listed is None:
        return None
    name = plain_name(model)
    entry = table().google.get(name) or table().google.get(plain_name(listed.name))
    regional, doubt = 1000, ""
    if region not in ("", "global"):
        regional = entry.regional if entry else 0
        if not regional:  # every new model of these costs a tenth more there
            new = not re.match(r"claude-(?:3|4|opus-4(?:-[01])?$|sonnet-4(?:-0)?$)|gemini-(?:[12]|pro|flash-1)", name)
            regional, doubt = (1100, _UNLISTED_REGION) if new and name.startswith(("claude", "gemini")) else (1000, "")
    return _adjusted(listed, entry.tiers if entry else {}, regional, doubt)


@cache
def service_tariff(name: str) -> Tariff:
    rates = {unit: ((0, rate),) for unit, rate in table().services[name].items()}
    return Tariff(name, table().source, {"input": ((0, 0),)} | rates)


def _from_table(name: str, rates: Rates, shares: TierShares, doubt: str = "") -> Tariff:
    return Tariff(f"aws/{name}", table().source, rates, _tiers(rates, shares), doubt)


def _adjusted(listed: Tariff, shares: TierShares, regional: int, doubt: str) -> Tariff:
    added = {tier: units for tier, units in shares.items() if tier not in listed.tiers}
    if regional == 1000 and not added and not doubt:
        return listed
    tiers = {
        tier: _scaled(rates, {"input": regional})
        for tier, rates in {**_tiers(listed.rates, added), **listed.tiers}.items()
    }
    tariff = Tariff(
        listed.name, listed.source, _scaled(listed.rates, {"input": regional}), tiers, listed.doubt or doubt
    )
    tariff.tier_sources = dict.fromkeys(added, table().source)
    if regional != 1000:
        tariff.source = f"{listed.source} x {regional / 1000:g} for the region" + (
            "" if doubt else f", by {table().source}"
        )
    return tariff


def _tiers(rates: Rates, shares: TierShares) -> dict[str, Rates]:
    return {tier: _scaled(rates, units) for tier, units in shares.items()}


def _scaled(rates: Rates, thousandths: dict[str, int]) -> Rates:
    """A unit of tokens with no figure of its own takes that of input. Fees stay as they are."""
    return {
        unit: tuple((above, -(-rate * thousandths.get(unit, thousandths["input"]) // 1000)) for above, rate in steps)
        if is_tokens(unit)
        else steps
        for unit, steps in rates.items()
    }
