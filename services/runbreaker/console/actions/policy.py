"""The organization's rules for runs."""

from typing import Annotated, Any, Final, Literal

from pydantic import AfterValidator, ConfigDict, Field

from runbreaker.console import views
from runbreaker.console.actions import action
from runbreaker.console.actions.prices import NewRates
from runbreaker.console.context import Session
from runbreaker.console.inputs import Data, Input, LimitUsd, parse
from runbreaker.schemas.commands import SetPolicy
from runbreaker.schemas.directory import Policy
from runbreaker.schemas.fields import MAX_TTL, WHOLE, Mode
from runbreaker.schemas.zones import zone_names

_DEFAULT: Final = Policy()


def _known_zone(name: str) -> str:
    if name not in zone_names():
        raise ValueError("must be the name of a time zone, such as UTC or Europe/Paris")
    return name


def _share(value: float) -> float:
    if not 1 / WHOLE <= value <= 1:
        raise ValueError("must be a share of the budget above 0 and at most 1, such as 0.8")
    return value


def _hide_defaults(schema: dict[str, Any]) -> None:
    for field in schema["properties"].values():
        field.pop("default", None)


class PolicyChange(Input):
    """A field that is left out stays as it is."""

    model_config = ConfigDict(json_schema_extra=_hide_defaults)

    self_declare_threshold_usd: LimitUsd = _DEFAULT.self_declare_threshold
    default_budget_usd: LimitUsd = _DEFAULT.default_budget
    default_mode: Mode = _DEFAULT.default_mode
    on_expiry: Literal["refuse", "observe"] = _DEFAULT.on_expiry
    max_wait_seconds: int = Field(default=_DEFAULT.max_wait_seconds, ge=0, le=MAX_TTL)
    assumed_output_tokens: int = Field(default=_DEFAULT.assumed_output_tokens, ge=1, le=10**7)
    fallback_price: NewRates | None = None
    warn_at: list[Annotated[float, AfterValidator(_share)]] = Field(default=[], max_length=16)
    timezone: Annotated[str, AfterValidator(_known_zone)] = _DEFAULT.timezone


@action("viewer")
async def get_policy(session: Session) -> views.Policy:
    """Read the policy."""
    return views.Policy.of(session.org.entry.policy)


@action("admin")
async def change_policy(session: Session, body: Data) -> views.Policy:
    """Change the given fields of the policy."""
    change = parse(PolicyChange, body)
    policy = Policy(
        self_declare_threshold=change.self_declare_threshold_usd,
        default_budget=change.default_budget_usd,
        default_mode=change.default_mode,
        on_expiry=change.on_expiry,
        max_wait_seconds=change.max_wait_seconds,
        assumed_output_tokens=change.assumed_output_tokens,
        fallback_price=change.fallback_price.price() if change.fallback_price else None,
        warn_at=sorted({round(share * WHOLE) for share in change.warn_at}),
        timezone=change.timezone,
    )
    if fields := sorted(name.removesuffix("_usd") for name in change.model_fields_set):
        await session.change(SetPolicy(org_id=session.org_id, actor=session.member.id, policy=policy, fields=fields))
    return await get_policy(session)
