"""What actions return, and the API sends. In Python, money is nano-dollars and time is Unix milliseconds."""

import json
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, PlainSerializer, WithJsonSchema
from yarl import URL

from runbreaker.schemas import directory, events
from runbreaker.schemas.answers import CapRow
from runbreaker.schemas.fields import WHOLE, Mode, Role, RunState, TripType, Window
from runbreaker.schemas.money import format_usd
from runbreaker.schemas.trips import format_time

Usd = Annotated[
    int,
    PlainSerializer(format_usd),
    WithJsonSchema({"type": "string", "pattern": r"^-?[0-9]+\.[0-9]{6,9}$", "examples": ["0.500000"]}),
]
Time = Annotated[int, PlainSerializer(format_time), WithJsonSchema({"type": "string", "format": "date-time"})]


class View(BaseModel):
    model_config = ConfigDict(frozen=True)


class Problem(View):
    """`param` names the field at fault, if one is."""

    code: str
    message: str
    param: str | None


class Failure(View):
    error: Problem


class Org(View):
    id: str
    name: str
    created_at: Time

    @classmethod
    def of(cls, org: directory.OrgEntry) -> "Org":
        return cls(id=org.org_id, name=org.name, created_at=org.created_at)


class CreatedOrg(Org):
    owner_token: str


class Member(View):
    id: str
    name: str
    role: Role
    created_at: Time
    removed_at: Time | None

    @classmethod
    def of(cls, member: directory.MemberEntry) -> "Member":
        return cls(
            id=member.id,
            name=member.name,
            role=member.role,
            created_at=member.created_at,
            removed_at=member.removed_at or None,
        )


class CreatedMember(Member):
    token: str


class Me(Member):
    org: Org


class Key(View):
    """`hint` is the secret's last characters."""

    id: str
    name: str
    hint: str
    tags: dict[str, str]
    require_run: bool
    created_at: Time
    revoked_at: Time | None

    @classmethod
    def of(cls, key: directory.KeyEntry) -> "Key":
        return cls(
            id=key.id,
            name=key.name,
            hint=key.hint,
            tags=key.tags,
            require_run=key.require_run,
            created_at=key.created_at,
            revoked_at=key.revoked_at or None,
        )


class CreatedKey(Key):
    secret: str


class Cap(View):
    """A cap and its present window. `key_id` is null for the organization's, `resets_at` for a `total`."""

    key_id: str | None
    window: Window
    limit_usd: Usd
    armed: bool
    mode: Literal["line", "loose"]
    spent_usd: Usd
    held_usd: Usd
    waiting: int
    resets_at: Time | None

    @classmethod
    def of(cls, row: CapRow) -> "Cap":
        return cls(
            key_id=row.key_id or None,
            window=row.cap.window,
            limit_usd=row.cap.limit,
            armed=row.cap.armed,
            mode=row.cap.mode,
            spent_usd=row.spent,
            held_usd=row.held,
            waiting=row.waiting,
            resets_at=row.resets_at or None,
        )


class Rates(View):
    """Dollars for a million tokens."""

    input_per_mtok: Usd
    output_per_mtok: Usd
    cache_read_per_mtok: Usd | None
    cache_write_per_mtok: Usd | None
    cache_write_1h_per_mtok: Usd | None

    @classmethod
    def of(cls, price: directory.Price) -> "Rates":
        return cls(
            input_per_mtok=price.input,
            output_per_mtok=price.output,
            cache_read_per_mtok=price.cache_read,
            cache_write_per_mtok=price.cache_write,
            cache_write_1h_per_mtok=price.cache_write_1h,
        )


class Price(Rates):
    model: str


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


class Run(View):
    """`spent_usd` includes sub-runs and `own_spent_usd` does not. `declared_usd` is what its caller asked for."""

    id: str
    key_id: str
    state: RunState
    mode: Mode
    parent_id: str | None
    tags: dict[str, str]
    budget_usd: Usd
    declared_usd: Usd
    clamp_reason: str | None
    spent_usd: Usd
    own_spent_usd: Usd
    held_usd: Usd
    opened_at: Time
    expires_at: Time
    closed_at: Time | None

    @classmethod
    def of(cls, run: events.RunRow) -> "Run":
        return cls(
            id=run.id,
            key_id=run.key_id,
            state=run.state,
            mode=run.mode,
            parent_id=run.ancestors[0] if run.ancestors else None,
            tags=run.tags,
            budget_usd=run.budget,
            declared_usd=run.declared,
            clamp_reason=run.clamp_reason or None,
            spent_usd=run.spent,
            own_spent_usd=run.own_spent,
            held_usd=run.held,
            opened_at=run.opened_at,
            expires_at=run.expires_at,
            closed_at=run.closed_at or None,
        )


class Receipt(View):
    """One decision of the ledger. The run's figures are as they stood just after it."""

    seq: int
    kind: str
    recorded_at: Time
    run_id: str | None
    key_id: str | None
    tags: dict[str, str]
    call_id: str | None
    model: str | None
    label: str | None
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    cost_usd: Usd
    hold_usd: Usd
    estimated: bool
    code: str | None
    run_spent_usd: Usd
    run_held_usd: Usd
    run_budget_usd: Usd
    actor: str | None
    pricing: dict[str, object] | None
    detail: dict[str, str]
    hash: str

    @classmethod
    def of(cls, receipt: events.Receipt) -> "Receipt":
        return cls(
            seq=receipt.seq,
            kind=receipt.kind,
            recorded_at=receipt.recorded_at,
            run_id=receipt.run_id or None,
            key_id=receipt.key_id or None,
            tags=receipt.tags,
            call_id=receipt.call_id or None,
            model=receipt.model or None,
            label=receipt.label or None,
            input_tokens=receipt.input_tokens,
            output_tokens=receipt.output_tokens,
            cache_read_tokens=receipt.cache_read_tokens,
            cache_write_tokens=receipt.cache_write_tokens,
            cost_usd=receipt.cost,
            hold_usd=receipt.hold,
            estimated=receipt.estimated,
            code=receipt.code or None,
            run_spent_usd=receipt.run_spent,
            run_held_usd=receipt.run_held,
            run_budget_usd=receipt.run_budget,
            actor=receipt.actor or None,
            pricing=json.loads(receipt.pricing) if receipt.pricing else None,
            detail=receipt.detail,
            hash=receipt.hash,
        )


class Change(View):
    """Who changed what. `actor` is a member's id, or `operator`."""

    seq: int
    kind: str
    recorded_at: Time
    actor: str
    actor_name: str
    run_id: str | None
    key_id: str | None
    call_id: str | None
    model: str | None
    detail: dict[str, str]


class Approval(View):
    run_id: str
    budget_usd: Usd


class Correction(View):
    call_id: str
    cost_usd: Usd


class Removed(View):
    removed: Literal[True]


class Webhook(View):
    """No `types` means every type. A URL often holds a secret, so a Viewer sees only its host."""

    id: str
    url: str
    types: list[TripType]
    created_at: Time

    @classmethod
    def of(cls, webhook: directory.WebhookEntry, *, whole_url: bool) -> "Webhook":
        url = webhook.url if whole_url else f"{URL(webhook.url).origin()}/…"
        return cls(id=webhook.id, url=url, types=webhook.types, created_at=webhook.created_at)


class CreatedWebhook(Webhook):
    secret: str


class Delivery(View):
    """One attempt to send one event. `status` is the endpoint's, if it answered."""

    event_id: str
    seq: int
    type: str
    attempt: int
    attempted_at: Time
    outcome: Literal["delivered", "retrying", "failed"]
    status: int | None
    error: str | None
    duration_ms: int
    next_attempt_at: Time | None


class SpendRow(View):
    """`group` is a key's id, a model, a day or a tag's value; null for spend that has none. `name` is a key's."""

    group: str | None
    name: str | None
    cost_usd: Usd
    calls: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int


class Spend(View):
    """Every group at once, so `next_cursor` is always null."""

    data: list[SpendRow]
    next_cursor: None
    group_by: str
    timezone: str
    total_usd: Usd
