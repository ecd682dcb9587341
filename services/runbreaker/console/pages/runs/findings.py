"""What a run's receipts say about why it cost what it did, and about the time that it lost."""

import asyncio
from dataclasses import dataclass
from typing import Final

from runbreaker.console.display import count, duration, percent, usd
from runbreaker.console.pages.runs import sentences
from runbreaker.history.clickhouse.database import Database
from runbreaker.history.queries import run_spend
from runbreaker.history.queries.run_spend import Agent, Conversation, Repeat, Waiting
from runbreaker.schemas.events import Receipt, RunRow

MOST_AGENTS: Final = 8

_LEAST_CALLS: Final = 3  # fewer are no trend
_LEAST_GROWTH: Final = 2
_LEAST_WAIT_MS: Final = 100


@dataclass(frozen=True)
class Finding:
    name: str
    words: str


@dataclass(frozen=True)
class Findings:
    """agents is empty unless the run has some, or sub-runs. With more than MOST_AGENTS, one more is listed."""

    causes: list[Finding]
    agents: list[Agent]
    worked_ms: int
    waits: list[Finding]


async def findings(database: Database, run: RunRow, looping: Receipt | None) -> Findings:
    repeats, conversation, agents, waiting = await asyncio.gather(
        _repeats(database, run, looping),
        run_spend.dearest_conversation(database, run),
        run_spend.by_agent(database, run, limit=MOST_AGENTS + 1),
        run_spend.waiting(database, run),
    )
    sub_agents = [agent for agent in agents if agent.agent_id or agent.sub_run_id]
    causes = repeats + (_context(conversation) if conversation else [])
    if len(agents) > 1 and sub_agents and sub_agents[0].spent > 0:
        causes.append(_dearest(sub_agents[0], run))
    waits = [_wait(each, waiting, run) for each in waiting if each.waited_ms >= _LEAST_WAIT_MS]
    return Findings(causes, agents if sub_agents else [], sum(each.duration_ms for each in waiting), waits)


async def _repeats(database: Database, run: RunRow, looping: Receipt | None) -> list[Finding]:
    """In a run that looped, its other repeated steps are ordinary work."""
    if looping is None:
        return [_repeat(repeat) for repeat in await run_spend.repeats(database, run)]
    loop = await run_spend.looped(database, run, looping)
    tools = ", ".join(dict.fromkeys([*loop.tools, *looping.tools])) or "The same steps"
    words = f"{tools} came round again and again with nothing new, in {count(loop.calls, 'call')} that cost"
    return [Finding("Loop", f"{words} {usd(loop.spent)}.")]


def _repeat(repeat: Repeat) -> Finding:
    tools = ", ".join(dict.fromkeys(repeat.tools))
    step = f"{tools} with the same arguments and result" if tools else "One step"
    return Finding("Repeated step", f"{step} came {repeat.calls:,} times, in calls that cost {usd(repeat.spent)}.")


def _context(conversation: Conversation) -> list[Finding]:
    found = []
    if conversation.calls >= _LEAST_CALLS and conversation.last_input >= _LEAST_GROWTH * conversation.first_input:
        growth = (
            f"from {conversation.first_input:,} to {conversation.last_input:,} tokens over {conversation.calls:,} calls"
        )
        found.append(
            Finding("Context grew", f"The input to {conversation.model} grew {growth}, and each call pays for it.")
        )
    if conversation.hits and conversation.misses >= _LEAST_CALLS - 1:
        hits = f"The input to {conversation.model} came from the cache in {count(conversation.hits, 'call')}"
        misses = f"the last {conversation.misses:,}, which cost {usd(conversation.misses_spent)}"
        found.append(Finding("Cache stopped hitting", f"{hits}, but not in {misses}."))
    return found


def _dearest(agent: Agent, run: RunRow) -> Finding:
    share = f", {percent(agent.spent, run.spent)} of the run" if run.spent else ""
    words = f"{agent.agent_id or agent.sub_run_id} spent {usd(agent.spent)} in {count(agent.calls, 'call')}{share}."
    return Finding("Dearest sub-agent", words)


def _wait(wait: Waiting, every: list[Waiting], run: RunRow) -> Finding:
    waited = f"{count(wait.calls, 'call')} waited for {sentences.WAITED_FOR.get(wait.limit, wait.limit)}."
    return Finding(duration(wait.waited_ms), f"{waited} {_cure(wait, every, run)}")


def _cure(wait: Waiting, every: list[Waiting], run: RunRow) -> str:
    held, spent = sum(each.held for each in every), sum(each.spent for each in every)
    oversized = f"Holds were {held // spent:,} times the calls' cost. " if spent and held >= 2 * spent else ""
    if wait.limit == "pause":
        return "A larger budget from the start would cure it."
    if run.mode == "strict":
        return f"{oversized}Strict mode holds the most that a call could cost: lower max_tokens, or use line mode."
    if oversized and run.holds == "limit":
        return f"{oversized}Watched holds would cure it: send x-runbreaker-run-holds: watched, or lower max_tokens."
    if oversized and run.holds == "watched":
        return f"{oversized}A call that cannot be stopped holds the most that it could cost: lower max_tokens."
    if wait.limit in ("run", "parent"):
        return "A larger budget would cure it. So would loose mode, which lets parallel calls pass the line."
    return "A higher cap would cure it. So would making the cap loose, which lets parallel calls pass it."
