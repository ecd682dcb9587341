"""Run tokens. A run keeps the hashes of its own, and a token reaches only that run and the runs under it."""

from typing import Final

from runbreaker.ledger.state.names import named
from runbreaker.ledger.state.partition import State
from runbreaker.ledger.state.rows import Run
from runbreaker.schemas.commands import RunToken
from runbreaker.schemas.reach import within

MAX_RUN_TOKENS: Final = 256  # for one run; a further one ends the oldest


def add(run: Run, token_hash: str) -> None:
    if token_hash not in run.tokens:
        run.tokens = [*run.tokens[1 - MAX_RUN_TOKENS :], token_hash]


def run_of(state: State, org_id: str, token: RunToken, key_id: str | None = None) -> Run | None:
    """The token's run, open or not, if the token is genuine."""
    run = state.runs.peek(named(org_id, token.run_id))
    return run if run and token.hash in run.tokens and key_id in (None, run.key_id) else None


def reaches(token: RunToken | None, run: Run | None) -> bool:
    """Whether a command made with this token, or with none, may touch the run."""
    return within(token, (run.id, *run.ancestors) if run else ())
