"""What the ledger says back to whoever sent a command."""

from typing import Literal

from msgspec import Struct

from runbreaker.schemas.directory import Cap
from runbreaker.schemas.events import RunRow

RefusalCode = Literal[
    "",
    "budget_exceeded",
    "run_expired",
    "run_stopped",
    "budget_busy",
    "budget_unverifiable",
    "unbounded_request",
    "invalid_api_key",
    "invalid_run_parent",
    "idempotency_conflict",
]


class Verdict(Struct, gc=False):
    """The answer to a request.

    queued: another verdict follows within wait_seconds. offered: its turn has come; it must confirm to be admitted.
    A refusal has a code, with scope and window for budget_exceeded, and otherwise perhaps a detail for the message.
    output_limit is set under strict only, and run_budget whenever the request's run exists. With loose, the hold does
    not keep others out, so the settlement should reach the log before the caller has the reply.
    """

    counter: int
    outcome: Literal["admitted", "queued", "offered", "refused"]
    call_id: str = ""
    hold: int = 0
    output_limit: int | None = None
    loose: bool = False
    run_budget: int | None = None
    run_spent: int = 0
    clamp_reason: str = ""
    wait_seconds: int = 0
    code: RefusalCode = ""
    scope: str = ""
    window: str = ""
    detail: str = ""


class Done(Struct):
    """A command was carried out, or else error and message say why not. Counter 0 answers a heartbeat.

    directory_seq is the organization's seq in the directory once that shows the change; 0 if nothing there changed.
    """

    counter: int
    error: Literal["", "not_found", "conflict", "forbidden", "invalid"] = ""
    message: str = ""
    directory_seq: int = 0


class CapRow(Struct):
    """A cap with its current window's figures. An empty key_id means the organization's; total never resets (0)."""

    key_id: str
    cap: Cap
    spent: int
    held: int
    waiting: int
    resets_at: int


class Report(Struct):
    """The ledger's own figures, all as of receipt seq, whose hash is given. Unknown runs and keys are left out."""

    counter: int
    seq: int
    hash: str
    runs: list[RunRow] = []
    caps: list[CapRow] = []


Answer = Verdict | Done | Report


class Answers(Struct):
    """One record of the reply topic, whose key is the id of the sender it is for."""

    partition: int
    answers: list[Answer]
