"""A model call on an edge at level 3: it quotes a true ceiling, reports its progress, obeys cuts, and repeats a reply
that ended at a limit of its own."""

from msgspec.structs import replace

from runbreaker.schemas import commands as c
from tests.simulation.model.provider import Prompt
from tests.simulation.model.tenant import TOKEN

LARGEST_OUTPUT = 20_000
AHEAD = 1000  # tokens that a watched stream holds beyond its cost so far
LONGEST_SILENCE = 1500
KINDS = ["stream"] * 4 + ["stream that cannot be stopped", "plain", "plain", "plain that cannot be changed"]


class Shape:
    """A request as its caller sent it, built on the quote that an older edge would give."""

    def __init__(self, world, quote):
        kind, limited_by_caller = world.pick(KINDS), world.chance(0.6)
        self.stream = kind.startswith("stream")
        self.worst_input = quote.estimate - quote.output_limit * TOKEN
        self.output_limit = quote.output_limit if limited_by_caller else LARGEST_OUTPUT
        self.tells_input_early = world.chance(0.5)
        self.speed = world.pick([500, 1000, 4000])
        worst = self.worst_input + self.output_limit * TOKEN
        self.quote = replace(
            quote,
            worst=worst,
            opening=min(self.worst_input + AHEAD * TOKEN, worst) if kind == "stream" else 0,
            entry=self.worst_input + AHEAD * TOKEN // 4 if kind == "stream" else 0,
            limited=quote.estimate if kind == "plain" and not limited_by_caller else 0,
        )

    def prompt(self, world, share=None):
        """With a `share` of 1, the worst case really happens."""
        if share is None:
            share = world.pick([1, 0.5, 0.1, 0.03, 0.03, world.rng.random(), 0]) / world.weather.thrift
        wants = int(self.output_limit * share)
        cached = share < 1 and world.chance(0.5)
        hidden = int(wants * world.pick([0, 0, 0, 0.5, 0.95]))
        return Prompt(self.worst_input // (10 if cached else 1), wants, hidden, self.speed, bool(self.quote.opening))


class ModelCall:
    """`settle(bill)` ends it, and `repeat(admit)` asks for its second try."""

    def __init__(self, world, provider, edge, admit, verdict, shape, prompt, settle, repeat):
        self._world, self._provider, self._edge = world, provider, edge
        self._admit, self._verdict, self._shape = admit, verdict, shape
        self._settle, self._repeat = settle, repeat
        self._cover, self._over, self._reported = verdict, False, 0
        self._limit = shape.output_limit
        if verdict.output_limit is not None or verdict.held_as == "limited":
            self._limit = admit.quote.output_limit if verdict.output_limit is None else verdict.output_limit
        self.reply = reply = provider.begin(verdict.call_id, prompt, self._limit)
        edge.calls[self] = None
        edge.after(reply.closed_at - world.now, self._end)
        if shape.stream:
            edge.watch(admit.org_id, admit.counter, self._reviewed)
            if world.chance(0.02):
                edge.after(world.below(reply.closed_at - world.now), self._close, "caller_hung_up")

    @property
    def now(self):
        return self._world.now

    def report(self):
        """Before each heartbeat."""
        spent, counter = self._so_far(), self._admit.counter
        if self._verdict.held_as != "watched":
            if spent > 2 * self._reported:
                self._reported = spent
                self._edge.progress(self._admit.org_id, c.Progress(counter, spent))
        elif spent > self._cover.hold and not self._cover.alone and self._edge.silence > LONGEST_SILENCE:
            self._close("cut")
        else:
            hold = min(spent + AHEAD * TOKEN, self._admit.quote.worst)
            if hold < self._cover.hold:
                self._cover = replace(self._cover, hold=hold)
            self._edge.progress(self._admit.org_id, c.Progress(counter, spent, hold=hold, spent=spent), urgent=False)

    def lose_connection(self):
        self._provider.close(self.reply)

    def _so_far(self):
        """The most that it can have cost. Reasoning cannot be seen, so it counts by a clock that runs fast."""
        shape, prompt, tokens = self._shape, self.reply.prompt, self.reply.written(self._world.now)
        tokens = min(tokens + min(tokens, prompt.hidden) // 2, self._limit)
        return (prompt.input_cost if shape.tells_input_early else shape.worst_input) + tokens * TOKEN

    def _reviewed(self, verdict):
        if verdict.cut:
            self._close("cut")
        else:
            self._cover = verdict

    def _close(self, code):
        if self._over or self._world.now >= self.reply.closed_at:
            return
        spent = self._so_far()
        self._provider.close(self.reply)
        stopped = self.reply.prompt.stoppable
        self._finish(c.Bill(spent if stopped else self.reply.bill, True, "m", code=code))

    def _end(self):
        if self._over:
            return
        reply, code = self.reply, ""
        if reply.tokens < reply.prompt.wants:
            code = "repeated" if self._verdict.held_as == "limited" else "output_limited"
        self._finish(c.Bill(reply.bill, False, "m", input_tokens=1000, output_tokens=reply.tokens, code=code))
        if code == "repeated":
            self._repeat(replace(self._admit, quote=replace(self._admit.quote, limited=0), step=None, repeat=True))

    def _finish(self, bill):
        self._over = True
        self._edge.note_gap(self)
        del self._edge.calls[self]
        self._settle(bill)
