"""The file's fields, checked by the API's own rules."""

import os
from typing import Annotated, Any

from pydantic import Field, ValidationError, model_validator

from runbreaker.cli.remote.configuration import state
from runbreaker.cli.remote.configuration.source import Source
from runbreaker.console.actions import keys, policy, prices
from runbreaker.console.actions.policy import PolicyChange
from runbreaker.console.actions.prices import ModelName, NewRates
from runbreaker.console.actions.webhooks import NewWebhook
from runbreaker.console.inputs import Input, NewCap, TagName, first_fault, refusal
from runbreaker.schemas.directory import KeyEntry, OrgEntry, Policy
from runbreaker.schemas.fields import MAX_TAG_VALUE, Window
from runbreaker.schemas.money import format_usd
from runbreaker.schemas.policy import public_name

_Caps = dict[Window, NewCap]


class _Section(Input):
    @model_validator(mode="before")
    @classmethod
    def _allow_empty_headings(cls, data: Any) -> Any:
        """`keys:` with nothing under it is null to YAML, and an empty list to its writer."""
        if not isinstance(data, dict):
            return data
        headings = {name for name, field in cls.model_fields.items() if isinstance(field.default, dict | list | Input)}
        return {name: value for name, value in data.items() if value is not None or name not in headings}


class _Tag(_Section):
    caps: _Caps = Field(default={})
    values: dict[Annotated[str, Field(min_length=1, max_length=MAX_TAG_VALUE)], _Caps] = Field(default={})


class _Key(keys.NewKey, _Section):
    id: str = ""


class _Webhook(NewWebhook, _Section):
    id: str = ""

    @model_validator(mode="before")
    @classmethod
    def _read_the_variable(cls, data: Any) -> Any:
        if not isinstance(data, dict) or "url_env" not in data:
            return data
        if "url" in data:
            raise ValueError("must have `url` or `url_env`, not both")
        if not (url := os.environ.get(str(data["url_env"]), "").strip()):
            raise ValueError(f"takes its URL from the variable {data['url_env']}, which is not set")
        return {name: value for name, value in data.items() if name != "url_env"} | {"url": url}


class _File(_Section):
    policy: PolicyChange = PolicyChange()
    prices: dict[ModelName, NewRates] = Field(default={})
    caps: _Caps = Field(default={})
    tags: dict[TagName, _Tag] = Field(default={})
    keys: list[_Key] = Field(default=[])
    webhooks: list[_Webhook] = Field(default=[])


def read(source: Source) -> state.State:
    if not isinstance(source.data, dict):
        raise source.error((), f"The file must have some of the sections {', '.join(_File.model_fields)}.")
    try:
        file = _File.model_validate(source.data)
    except ValidationError as error:
        fault = first_fault(error)
        raise source.error(fault["loc"], refusal(_File, fault).message) from None
    given = file.policy.for_ledger()
    wanted = state.State(
        policy=policy.Policy.of(Policy(**given)).model_dump(include={public_name(name) for name in given}),
        prices={model: prices.Rates.from_row(rates.price()).model_dump() for model, rates in file.prices.items()},
        caps=_caps(file.caps),
    )
    for name, tag in file.tags.items():
        wanted.tags |= {(name, value): _caps(caps) for value, caps in ({"": tag.caps} | tag.values).items()}
    for key in file.keys:
        body = keys.Key.of(KeyEntry("", "", secret_hash="", **key.for_ledger()), OrgEntry("", "", 0)).model_dump()
        wanted.keys.append(state.Key(key.id, state.key_body(body), _caps(key.caps)))
    for webhook in file.webhooks:
        body = {"url": webhook.url, "types": sorted(set(webhook.types)), "format": webhook.format}
        wanted.webhooks.append(state.Webhook(webhook.id, body))
    return wanted


def _caps(caps: _Caps) -> state.Caps:
    return {window: dict(cap) | {"limit_usd": format_usd(cap.limit_usd)} for window, cap in caps.items()}
