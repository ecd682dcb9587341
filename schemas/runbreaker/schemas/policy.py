"""An organization's policy. Its fields are the one table from which the API, the form and receipts take theirs."""

from typing import Annotated, Final, Literal, NamedTuple, get_args, get_type_hints

from msgspec import Meta, Struct, field

from runbreaker.schemas.fields import MAX_TTL, WHOLE, HoldSize, Limit, Mode, Name, OnLoop, Rate
from runbreaker.schemas.money import DOLLAR


class Price(Struct, frozen=True):
    """Nano-dollars for a million tokens. A cache rate that is null has not been set."""

    input: Rate
    output: Rate
    cache_read: Rate | None = None
    cache_write: Rate | None = None
    cache_write_1h: Rate | None = None


class Setting(NamedTuple):
    """How people meet a field. A choice has a label for each of its values."""

    kind: Literal["usd", "number", "choice", "shares", "zone", "price"]
    label: str
    hint: str
    options: tuple[tuple[str, str], ...] = ()


def _choice(label: str, hint: str, **options: str) -> Setting:
    return Setting("choice", label, hint, tuple(options.items()))


class Policy(Struct):
    """An organization's rules for runs. Money is in nano-dollars and warn_at in millionths."""

    self_declare_threshold: Annotated[
        Limit,
        Setting(
            "usd",
            "Self-declare threshold in dollars",
            "The most a caller may declare for a run. A larger budget is lowered to this, unless that run is approved.",
        ),
    ] = 25 * DOLLAR
    default_budget: Annotated[
        Limit,
        Setting("usd", "Default budget in dollars", "For a run that declares none. The threshold lowers this too."),
    ] = 25 * DOLLAR
    default_mode: Annotated[
        Mode,
        _choice(
            "Default mode",
            "How far a run can pass its budget when calls go in parallel.",
            line="Line: by one call at most",
            strict="Strict: never",
            loose="Loose: by every call in flight",
        ),
    ] = "line"
    on_expiry: Annotated[
        Literal["refuse", "observe"],
        _choice(
            "When a run's time is up",
            "Subscribers hear of the expiry either way.",
            refuse="Refuse its calls",
            observe="Let it go on under its budget",
        ),
    ] = "refuse"
    max_wait_seconds: Annotated[
        int,
        Meta(ge=0, le=MAX_TTL),
        Setting("number", "Longest wait in seconds", "How long a call may queue behind the holds of other calls."),
    ] = 300
    assumed_output_tokens: Annotated[
        int,
        Meta(ge=1, le=10**7),
        Setting("number", "Assumed output tokens", "Tried first for a call with no output limit, if room is short."),
    ] = 16_384
    fallback_price: Annotated[
        Price | None,
        Setting(
            "price",
            "Fallback price",
            "Dollars for a million tokens, for models with no price. Without it, an armed limit refuses them.",
        ),
    ] = None
    warn_at: Annotated[
        list[Annotated[int, Meta(gt=0, le=WHOLE)]],
        Meta(max_length=16),
        Setting("shares", "Warn at", "Shares of a budget or cap at which subscribers are warned, such as 0.5, 0.8."),
    ] = field(default_factory=lambda: [800_000])
    timezone: Annotated[
        Name, Setting("zone", "Time zone", "For the windows of caps, days of spend, and times on these pages.")
    ] = "UTC"
    unpriced_models: Annotated[
        Literal["refuse", "nearest"],
        _choice(
            "Models with no price",
            "Refusing applies only under a budget or a cap: other calls are served, and counted as unpriced. "
            "The nearest is the dearest listed model of the same family and generation. Its costs are estimates.",
            refuse="Refuse them",
            nearest="Price them as the nearest",
        ),
    ] = "refuse"
    default_holds: Annotated[
        HoldSize,
        _choice(
            "Default holds",
            "What is set aside for a call while it runs. Strict runs ignore this.",
            watched="Watched: little, and streams are cut at the line",
            limit="Limit: all that it may cost, so calls wait more",
            learned="Learned: its usual cost, and a run may spend double",
        ),
    ] = "limit"  # what a policy from level 1 has; the ledger makes new ones watched
    on_loop: Annotated[
        OnLoop,
        _choice(
            "When a run loops",
            "Polling a job that is not done looks like a loop. A caller can only make this stricter.",
            warn="Tell subscribers",
            stop="Stop the run",
            off="Do nothing",
        ),
    ] = "warn"


SETTINGS: Final[dict[str, Setting]] = {
    name: get_args(hint)[-1] for name, hint in get_type_hints(Policy, include_extras=True).items()
}


def public_name(name: str) -> str:
    """A field's name in the API and in receipts."""
    return f"{name}_usd" if SETTINGS[name].kind == "usd" else name
