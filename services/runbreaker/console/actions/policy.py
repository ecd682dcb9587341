"""The organization's rules for runs."""

from typing import Annotated, Any, Final, Literal

from pydantic import AfterValidator, ConfigDict, Field

from runbreaker.console.actions import Endpoint, action
from runbreaker.console.actions.prices import NewRates, Rates
from runbreaker.console.context import Session
from runbreaker.console.inputs import Data, Input, LimitUsd, parse
from runbreaker.console.views import Usd, View
from runbreaker.schemas import directory
from runbreaker.schemas.commands import SetPolicy
from runbreaker.schemas.fields import MAX_TTL, WHOLE, Mode
from runbreaker.schemas.zones import zone_names

_DEFAULT: Final = directory.Policy()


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


class Policy(View):
    self_declare_threshold_usd: Usd
    default_budget_usd: Usd
    default_mode: Mode
    on_expiry: Literal["refuse", "observe"]
    max_wait_seconds: int
    assumed_output_tokens: int
    fallback_price: Rates | None
    warn_at: list[float]
    timezone: str

    @classmethod
    def of(cls, policy: directory.Policy) -> "Policy":
        return cls(
            self_declare_threshold_usd=policy.self_declare_threshold,
            default_budget_usd=policy.default_budget,
            default_mode=policy.default_mode,
            on_expiry=policy.on_expiry,
            max_wait_seconds=policy.max_wait_seconds,
            assumed_output_tokens=policy.assumed_output_tokens,
            fallback_price=Rates.of(policy.fallback_price) if policy.fallback_price else None,
            warn_at=[share / WHOLE for share in policy.warn_at],
            timezone=policy.timezone,
        )


@action("viewer")
async def get_policy(session: Session) -> Policy:
    """Read the policy."""
    return Policy.of(session.org.entry.policy)


@action("admin")
async def change_policy(session: Session, body: Data) -> Policy:
    """Change the given fields of the policy."""
    change = parse(PolicyChange, body)
    policy = directory.Policy(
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


ENDPOINTS: Final = (
    Endpoint("GET", "/policy", get_policy),
    Endpoint("PATCH", "/policy", change_policy, body=PolicyChange),
)
