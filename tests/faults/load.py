"""Agents that go on spending through every fault, and an administrator who goes on changing things."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count

import httpx

from runbreaker.schemas.fields import partition_of
from runbreaker.schemas.money import format_usd
from tests.faults.caller import PATIENCE, Caller, Terms
from tests.faults.judge import says_closed
from tests.support.deployment import checked
from tests.support.processes import eventually
from tests.support.standins.provider import call_c

AGENTS = 12
COST_OF_C = 10_500_000
_AMPLE = 20 * 10**9
_MODES = ("line", "strict", "loose")
_HOLDS = (None, "limit", "learned")  # None is the default, `watched`
_STEPS = {"plain": 6, "stream": 5, "hang-up": 1, "hold": 2, "charge": 1, "check": 1}


class Load:
    """Each partition gets an organization; run ids are unique across them. The event `aborting` ends all waiting."""

    def __init__(self, deployment, edges, partitions, seed, aborting, max_wait):
        self._aborting, self._ending, self._max_wait = aborting, threading.Event(), max_wait
        self.caller = Caller(edges, self._aborting)
        self.healthy, self.revoked = set(), {}
        self._seed, self._names = seed, count(1)
        self._closed, self._revoked, self._brief, self._runaways = {}, [], [], {}
        self._stuck = set()  # runs that a dead edge's holds keep from going on, and from tripping
        self._orgs, self._open, self._capped, self._raises = {}, {}, {}, count(2)
        while len(self._orgs) < partitions:
            org = deployment.new_org()
            self._orgs.setdefault(partition_of(org.id, partitions), org)
        for org in self._orgs.values():
            self._prepare(org)
        self._plays = {self._ample: 5, self._snug: 3, self._runaway: 7, self._at_cap: 2, self._free: 2, self._retry: 2}
        self._plays |= dict.fromkeys((self._by_token, self._counted, self._looping, self._paused, self._customer), 2)
        self._plays |= {self._long_streams: 4, self._unbounded: 3}
        self._threads = ThreadPoolExecutor(AGENTS + 1)

    @property
    def orgs(self):
        return list(self._orgs.values())

    def __enter__(self):
        plays = [self._act] * AGENTS + [self._administer]
        self._playing = [self._threads.submit(self._repeat, play, number) for number, play in enumerate(plays)]
        return self

    def __exit__(self, *_):
        self._ending.set()
        self._threads.shutdown()
        self.caller.close()

    def wait_until_served(self):
        """Every edge serves a new run of every organization, and refuses a closed run and a revoked key."""
        for playing in self._playing:
            if playing.done():
                playing.result()
        rng = random.Random(f"{self._seed} {next(self._names)}")
        for edge in range(len(self.caller.edges)):
            for terms in self._open.values():
                self._expect(200, self._run(terms, "probe", _AMPLE, healthy=True), edge)
            if self._closed:
                self._expect(402, rng.choice(list(self._closed.values())), edge)
            if self._revoked:
                self._expect(401, self._run(self._revoked[-1], "late", _AMPLE), edge)
                self.caller.call(self._revoked[-1], edge)

    def end(self):
        """Stop, try every closed run and revoked key once more, and wait until the ledger has no more to decide."""
        self._ending.set()
        for playing in self._playing:
            playing.result()
        self._pass_a_line_with_streams()
        for terms in self._brief:
            self.caller.finish(terms, 0)
        for turn, terms in enumerate(list(self._closed.values())):
            self._expect(402, terms, turn)
        for terms in self._revoked:
            for edge in range(len(self.caller.edges)):
                self._expect(401, terms, edge)
        for org in self.orgs:
            eventually(lambda org=org: self._holds_nothing(org), 120, f"that nothing stays held in {org.id}")

    def _prepare(self, org):
        checked(org.api("PATCH", "/policy", json={"max_wait_seconds": self._max_wait}))
        checked(org.api("PUT", "/org/caps/total", json={"limit_usd": "1", "armed": False}))
        key_id, secret = org.new_key("capped")
        checked(org.api("PUT", f"/keys/{key_id}/caps/total", json={"limit_usd": "0.1", "armed": True}))
        checked(org.api("PUT", "/tags/customer/caps/total", json={"limit_usd": "0.03", "armed": True}))
        org.sync()
        self._open[org.id] = Terms(org.id, org.key_id, org.key)
        self._capped[org.id] = Terms(org.id, key_id, secret, capped=True)

    def _repeat(self, play, number):
        rng = random.Random(f"{self._seed} player {number}")
        while not self._ending.is_set():
            play(rng, rng.choice(self.orgs))

    def _act(self, rng, org):
        plays = self._plays
        rng.choices(list(plays), plays.values())[0](rng, org)

    def _ample(self, rng, org):
        """Far from its line. Some end by their TTL, some by `finish` and some not at all."""
        brief = rng.random() < 0.2
        run = self._run(self._open[org.id], "ample", _AMPLE, rng.choice(_MODES), healthy=True, brief=brief)
        self._work(rng, run, 8, healthy=True)
        if not brief and rng.random() < 0.3:
            self.caller.finish(run, rng.randrange(2))

    def _snug(self, rng, org):
        """All its calls fit, by less than one hold's excess: counting a dead edge's hold for certain would trip it."""
        budget, mode = 3 * COST_OF_C + 1_000_000, rng.choice(("line", "loose"))
        run = self._run(self._open[org.id], "snug", budget, mode, healthy=True)
        for _ in range(3):
            self._step(rng, run, rng.choice(("plain", "stream")))

    def _runaway(self, rng, org):
        """Agents share one until it trips, so that their calls wait for each other's holds."""
        budget = rng.randrange(30, 120) * 1_000_000
        self._work(rng, self._shared(org, "runaway", budget, rng.choice(_MODES), holds=rng.choice(_HOLDS)), 8)

    def _long_streams(self, rng, org):
        """Each outgrows its first hold, and together they pass the line, so that some are cut."""
        run = self._shared(self.orgs[0], "streams", rng.randrange(150, 300) * 1_000_000)
        for _ in range(2):
            self._step(rng, run, "stream", seconds=3, tokens=rng.randrange(2500, 6000), max_tokens=8000)

    def _pass_a_line_with_streams(self):
        """Among the faults, too few streams may overlap for any to be cut. With none under way, these always are."""
        run = self._run(self._open[self.orgs[0].id], "streams", 200_000_000)
        with ThreadPoolExecutor(4) as threads:
            how = {"seconds": 6, "tokens": 8000, "max_tokens": 8000}
            list(threads.map(lambda edge: self.caller.call(run, edge, "stream", **how), range(4)))

    def _unbounded(self, rng, org):
        """Plain calls with a vast output limit. The edge lowers it, and repeats a call whose reply ends there."""
        run = self._shared(self.orgs[0], "unbounded", 3 * 10**9)
        for _ in range(3):
            self._step(rng, run, "plain", tokens=rng.choice((500, 500, 20_000)), max_tokens=64_000)

    def _shared(self, org, name, *terms, **more):
        """The organization's run of this name, or a new one once that can go no further."""
        run = self._runaways.get((org.id, name))
        if run is None or run.run_id in self._closed or run.run_id in self._stuck:
            run = self._runaways[org.id, name] = self._run(self._open[org.id], name, *terms, **more)
        return run

    def _at_cap(self, rng, org):
        for _ in range(3):
            self._step(rng, self._capped[org.id])

    def _free(self, rng, org):
        """Under no armed limit."""
        for _ in range(2):
            self._step(rng, self._open[org.id], rng.choice(("plain", "stream")))

    def _by_token(self, rng, org):
        run = self._run(self._open[org.id], "token", _AMPLE, healthy=True, holds="learned")
        if token := self.caller.open_run(run, rng.randrange(2)):
            self._work(rng, replace(run, secret=token, run_headers={}), 4, healthy=True)

    def _counted(self, rng, org):
        run = self._run(self._open[org.id], "counted", _AMPLE, max_calls="2")
        for _ in range(3):
            self._step(rng, run, "plain")

    def _looping(self, rng, org):
        run, messages = self._run(self._open[org.id], "looping", _AMPLE, on_loop="stop"), call_c()["messages"]
        for turn in range(12):
            if says_closed(attempt := self.caller.call(run, rng.randrange(2), messages=messages)):
                self._closed[run.run_id] = run
            if attempt.status != 200:
                return
            use = {"id": f"call_{turn}", "type": "function", "function": {"name": "ls", "arguments": "{}"}}
            messages += (
                {"role": "assistant", "tool_calls": [use]},
                {"role": "tool", "tool_call_id": use["id"], "content": "a"},
            )

    def _paused(self, rng, org):
        """Reaches its line, waits there, and is raised."""
        run = self._run(self._open[org.id], "paused", COST_OF_C, healthy=True, at_line="pause")
        if any(self._step(rng, run, "plain").refusal == "run_paused" for _ in range(3)):
            _ask(org, "POST", f"/runs/{run.run_id}/raise", {"budget_usd": "1"})
            self._step(rng, run, "plain")

    def _customer(self, rng, org):
        """Under the cap on each value of a tag. Agents meet on the same values for a few seconds."""
        terms = replace(self._open[org.id], capped=True, tags=f",customer=c{int(time.monotonic() / 10)}")
        for _ in range(3):
            self._step(rng, terms, rng.choice(("plain", "stream")))

    def _retry(self, rng, org):
        """Comes back to a closed run, with a larger budget."""
        if self._closed:
            run = rng.choice(list(self._closed.values())[-20:])
            self._step(rng, replace(run, run_headers=run.run_headers | {"x-recovea-run-budget": "20"}), "plain")

    def _work(self, rng, run, steps, healthy=False):
        """Once the run is open, a sub-run may take some of the steps."""
        runs = [run]
        for _ in range(steps):
            attempt = self._step(rng, rng.choice(runs))
            if attempt.status == 402 or self._ending.is_set():
                return
            if attempt.status == 200 and len(runs) == 1 and rng.random() < 0.15:
                runs.append(self._run(run, "sub", _AMPLE, rng.choice(_MODES), healthy=healthy, parent=run.run_id))

    def _step(self, rng, terms, kind=None, **call):
        kind = kind or rng.choices(list(_STEPS), _STEPS.values())[0]
        edge, seconds, cost = rng.randrange(2), rng.uniform(0.1, 0.9), rng.randrange(1, 5000) * 1000
        if kind == "hold":
            attempt = self.caller.use_tool(terms, edge, cost, seconds)
        elif kind == "charge":
            attempt = self.caller.charge(terms, edge, cost)
        elif kind == "check":
            attempt = self.caller.check(terms, edge)
        else:
            api = rng.choice(("chat", "messages") if "max_tokens" in call else ("chat", "responses", "messages"))
            attempt = self.caller.call(terms, edge, kind, api, **{"seconds": seconds} | call)
        if says_closed(attempt):
            self._closed[terms.run_id] = terms
        elif attempt.decided and attempt.refusal == "budget_unverifiable":
            self._stuck.add(terms.run_id)
        self._ending.wait(rng.uniform(0, 0.1) if attempt.status == 200 else 0.25)
        return attempt

    def _run(self, terms, name, budget, mode="line", *, healthy=False, brief=False, parent=None, **more):
        headers = {
            "x-recovea-run-budget": format_usd(budget),
            "x-recovea-run-ttl": "60" if brief else "86400",
            "x-runbreaker-run-mode": mode,
        }
        for term, value in (more | {"parent": parent}).items():
            if value is not None:
                headers[f"x-runbreaker-run-{term.replace('_', '-')}"] = value
        run = replace(terms, run_id=f"{name}-{next(self._names)}", run_headers=headers)
        if healthy:
            self.healthy.add(run.run_id)
        if brief:
            self._brief.append(run)
        return run

    def _administer(self, rng, org):
        """Makes a key, uses it, stops its run, revokes it and tries it again; then raises a cap."""
        made = self._change(org, "POST", "/keys", {"name": "doomed"})
        key = Terms(org.id, made["id"], made["secret"])
        run = self._run(key, "doomed", _AMPLE, healthy=True)
        if self._step(rng, run, "plain").status == 200 and rng.random() < 0.5:
            self._change(org, "POST", f"/runs/{run.run_id}/stop")
        self._step(rng, key, "plain")
        self._change(org, "DELETE", f"/keys/{key.key_id}")
        self.revoked[key.key_id] = time.time()
        self._revoked.append(key)
        for terms in (run, key, rng.choice(self._revoked)):
            self._step(rng, terms, "plain")
        cap = {"limit_usd": format_usd(next(self._raises) * 10**7 + 10**8), "armed": True}
        cap["mode"] = rng.choice(("line", "loose"))
        self._change(org, "PUT", f"/keys/{self._capped[org.id].key_id}/caps/total", cap)

    def _change(self, org, method, path, body=None):
        deadline = time.monotonic() + PATIENCE
        while not self._aborting.is_set() and time.monotonic() < deadline:
            if (response := _ask(org, method, path, body)) is not None:
                return checked(response)
            time.sleep(0.3)
        raise AssertionError(f"the console did not take {method} {path}")

    def _expect(self, status, terms, edge):
        def answered():
            attempt = self.caller.call(terms, edge)
            assert attempt.status == status or self._aborting.is_set(), f"still not {status} after the fault: {attempt}"
            return True

        eventually(answered, 120)

    def _holds_nothing(self, org):
        time.sleep(0.2)
        response = _ask(org, "GET", "/org/caps/total")
        return response is not None and not float(checked(response)["held_usd"]) and not response.json()["waiting"]


def _ask(org, method, path, body=None):
    """The console's answer, or None during an outage."""
    try:
        response = org.api(method, path, json=body)
    except httpx.TransportError:
        return None
    return None if response.status_code == 503 else response
