"""The call's state machine, in every order of its events. It has no I/O, so each order takes microseconds."""

import json
import random
from itertools import permutations, product
from math import inf

import pytest

from runbreaker.edge import refusals
from runbreaker.edge.call.abandoned import AbandonedStreams
from runbreaker.edge.call.endings import Ending
from runbreaker.edge.call.machine import Call, Setting, State
from runbreaker.edge.call.steps import Steps
from runbreaker.edge.settings import EdgeSettings
from runbreaker.metering.pricing.prices import PriceBook
from runbreaker.metering.providers.routes import find_route
from runbreaker.metering.request import PricedRequest
from runbreaker.schemas.answers import Latest, Verdict
from runbreaker.schemas.commands import Admit, Defer
from runbreaker.schemas.directory import Policy, Price
from runbreaker.schemas.money import DOLLAR

SETTINGS = EdgeSettings()
BOOK = PriceBook(SETTINGS, {})
PRICES = {"m": Price(3 * DOLLAR, 15 * DOLLAR, cache_read=3 * DOLLAR // 10)}
EXACT = 10_500_000  # 1,000 tokens in and 500 out

USAGE = {"prompt_tokens": 1000, "completion_tokens": 500}
CHAT = {"model": "m", "messages": [{"role": "user", "content": "tok " * 1000}], "max_tokens": 500}
SSE, JSON = {"content-type": "text/event-stream"}, {"content-type": "application/json"}


def event(**fields):
    return b"data: %b\n\n" % json.dumps(fields).encode()


TEXT = event(choices=[{"index": 0, "delta": {"content": "hello"}}])
ANSWERED = event(choices=[{"index": 0, "delta": {}, "finish_reason": "stop"}])
LAST = event(choices=[], usage=USAGE) + b"data: [DONE]\n\n"
PLAIN = json.dumps({"choices": [{"message": {"content": "hello"}}], "usage": USAGE}).encode()
STORED = {"model": "m", "input": "go on", "previous_response_id": "resp_0", "stream": True}
DELTA = event(type="response.output_text.delta", delta="hi")
COMPLETED = event(
    type="response.completed", response={"status": "completed", "usage": {"input_tokens": 1000, "output_tokens": 500}}
)
AT_LIMIT = json.dumps({"choices": [{"message": {}, "finish_reason": "length"}], "usage": USAGE}).encode()
GEMINI, PART = "models/m:streamGenerateContent", {"content": {"parts": [{"text": "hello"}]}}
GEMINI_END = {
    "candidates": [PART | {"finishReason": "STOP"}],
    "usageMetadata": {"promptTokenCount": 1000, "candidatesTokenCount": 500},
}
QUEUED = b'{"id":"resp_1","object":"response","status":"queued"}'
CREATED = event(type="response.created", response={"id": "resp_1", "object": "response", "status": "queued"})
BACKGROUND = {"model": "m", "input": "hi", "background": True}
STREAM = [(200, SSE), TEXT, ANSWERED, LAST, ""]
LONG_PROMPT = CHAT | {"stream": True, "messages": [{"role": "user", "content": "tok " * 75_000}]}

# The path, the request, and what the provider does: headers, then bytes, then an end that may name a fault.
SCRIPTS = {
    "plain": ("chat/completions", CHAT, [(200, JSON), PLAIN[:20], PLAIN[20:], ""]),
    "stream": ("chat/completions", CHAT | {"stream": True}, STREAM),
    "unknown host": ("/upstreams/host/v1/chat/completions", CHAT | {"stream": True}, STREAM),
    "unlabelled": ("chat/completions", CHAT | {"stream": True}, [(200, {}), TEXT, ANSWERED + LAST, ""]),
    "stream unasked": ("chat/completions", CHAT, [(200, SSE), TEXT, ANSWERED + LAST, ""]),
    "plain for a stream": ("chat/completions", CHAT | {"stream": True}, [(200, JSON), PLAIN, ""]),
    "stored input": ("responses", STORED, [(200, SSE), DELTA, COMPLETED, ""]),
    "background": ("responses", BACKGROUND, [(200, JSON), QUEUED, ""]),
    "background stream": ("responses", BACKGROUND | {"stream": True}, [(200, SSE), CREATED, DELTA, COMPLETED, ""]),
    "runs on": (GEMINI, {"contents": []}, [(200, SSE), event(candidates=[PART]), event(**GEMINI_END), ""]),
    "at our limit": ("chat/completions", CHAT | {"max_tokens": None}, [(200, JSON), AT_LIMIT, ""]),
    "error": ("chat/completions", CHAT | {"stream": True}, [(429, JSON), b"{}", ""]),
    "no reply": ("chat/completions", CHAT, ["dropped the connection"]),
    "broken plain": ("chat/completions", CHAT, [(200, JSON), PLAIN[:20], "dropped the connection"]),
    "broken stream": ("chat/completions", CHAT | {"stream": True}, [(200, SSE), TEXT, "dropped the connection"]),
}
WHOLE = ("plain", "stream", "unlabelled", "stream unasked", "plain for a stream", "stored input")


class World:
    """A driver that records the call's actions, and fails on one that a real driver could not carry out."""

    def __init__(self, script, *, admits=True, held_as="", alone=False, abandoned=None):
        path, body, replies = SCRIPTS[script] if isinstance(script, str) else script
        route = find_route("POST", path if path.startswith("/") else f"/v1/{path}")
        request = PricedRequest(route, json.dumps(body).encode(), BOOK, PRICES, Policy())
        admit = Admit(org_id="org", key_id="key", model="m", quote=request.quote)
        steps = Steps(admit, request.take_conversation(), "secret", route.path, lambda _: None)
        self.now, self.heard_at, self.replies, self.admits = 0.0, inf, ["sent", *replies], admits
        held_as = held_as if (held_as == "watched") == request.stream else ""
        self.verdict = Verdict(1, "admitted", "edge-1", EXACT // 10, held_as=held_as, alone=alone)
        self.awaited = None  # the ledger, the provider or the log
        self.watching = self.was_admitted = self.was_sent = self.streaming = self.gone = self.unlogged = False
        self.settlements, self.written, self.last = [], b"", []
        setting = Setting(
            SETTINGS, abandoned or AbandonedStreams(), lambda: self.now, lambda _: self.now - self.heard_at
        )
        self.call = Call(request, admit, steps, "OpenAI", setting)
        self.call.start(self)

    # Actions

    def ask(self, admit):
        self.awaited = "ledger"

    def watch(self, counter):
        self.watching = True

    def send(self, body, kept):
        assert self.was_admitted
        self.awaited = "provider"

    def cancel(self):
        self.awaited = None

    def report(self, progress, urgent):
        assert self.was_admitted and not self.settlements

    def settle(self, command, ending, wait):
        self.settlements.append((command, ending))
        self.unlogged = wait

    def begin_stream(self, headers):
        assert not (self.streaming or self.gone or self.last)
        self.streaming = True

    def write(self, data):
        assert self.streaming and data and not (self.gone or self.last)
        assert self.settlements or b"[DONE]" not in data, "the last event went out before the settlement"
        self.written += data

    def dismiss(self, refused):
        assert not (self.gone or self.last)
        self.gone = True

    def repeat(self):
        assert self.settlements and not (self.streaming or self.gone)
        self.last.append(("repeat", None))

    def respond(self, headers, body):
        assert self.settlements and not self.streaming
        self.last.append(("respond", body))

    def end_stream(self, whole):
        assert self.settlements and self.streaming
        self.last.append(("end_stream", whole))

    def close(self, refused):
        assert not (refused and self.streaming), "a refusal cannot follow a reply that has begun"
        self.last.append(("close", refused))

    # Events

    def advance(self):
        """What the call waits for happens, if it can."""
        call = self.call
        if self.unlogged:
            self.unlogged = False
            call.logged()
        elif self.awaited == "ledger":
            self.awaited, self.was_admitted = None, self.admits
            if self.admits:
                call.admitted(self.verdict)
            else:
                call.refused(refusals.BUDGET_EXCEEDED())
        elif self.awaited == "provider" and self.replies and (call.state is State.SENDING or call.wants_bytes):
            match self.replies.pop(0):
                case "sent":
                    self.was_sent = True
                    call.request_sent()
                case (status, headers):
                    call.reply_began(status, headers)
                case bytes() as chunk:
                    call.reply_bytes(chunk)
                case fault:
                    call.reply_ended(fault)

    def hang_up(self):
        self.gone = True
        self.call.hung_up()

    def stop(self):
        self.call.stopped(refusals.SHUTTING_DOWN())

    def moment(self):
        self.now += 1.5
        self.call.tick()

    def deadline(self):
        self.now += 4000
        self.call.tick()

    def cut(self):
        if self.watching:
            self.call.reviewed(Verdict(1, "refused", code="budget_exceeded", scope="run", window="run", cut=True))

    def cover(self):
        if self.watching:
            self.call.reviewed(Verdict(1, "admitted", hold=DOLLAR))

    def silence(self):
        self.heard_at = min(self.heard_at, self.now)

    def stall(self):
        if self.streaming:
            self.call.reader_stalled()

    def resume(self):
        self.call.reader_resumed()

    def fault(self):
        self.call.failed()

    def play(self, events):
        for name in [*events, "resume", *["advance"] * 12]:
            getattr(self, name)()
        return self

    def check(self, events):
        assert (self.call.state, len(self.last)) == (State.OVER, 1), events
        assert len(self.settlements) == self.was_admitted, events
        for command, ending in self.settlements:
            if isinstance(command, Defer):
                continue
            bill = command.bill
            if not self.was_sent and ending is not Ending.FAULT:
                assert bill.cost == 0, events
            elif bill.code != "provider_429":
                assert bill.cost == EXACT or (bill.estimated and bill.cost > 0), events
            if self.last == [("end_stream", True)]:
                assert (b"was cut short" in self.written) == bill.estimated, events


def orders(steps, interruptions):
    """Every way to put these interruptions among so many steps of the call's own."""
    for order in permutations(interruptions):
        for places in product(range(steps + 1), repeat=len(order)):
            if list(places) == sorted(places):
                events = ["advance"] * steps
                for place, name in reversed(list(zip(places, order, strict=True))):
                    events.insert(place, name)
                yield events


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_call_is_settled_once_in_every_order_of_hang_up_stop_and_deadline(script):
    for events in orders(len(SCRIPTS[script][2]) + 3, ["hang_up", "stop", "deadline"]):
        World(script).play(events).check(events)


@pytest.mark.parametrize("script", ["stream", "unlabelled", "stored input", "runs on"])
def test_a_stream_is_settled_once_in_every_order_of_cut_hang_up_and_stall(script):
    for events in orders(len(SCRIPTS[script][2]) + 3, ["cut", "hang_up", "stall"]):
        World(script, held_as="watched").play(events).check(events)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_call_is_settled_once_whatever_else_happens(script):
    chance = random.Random(script)
    kinds = {"advance": 24, "hang_up": 2, "moment": 3, "stall": 3, "resume": 3, "stop": 1, "deadline": 1, "fault": 1}
    kinds |= {"cut": 2, "cover": 1, "silence": 2}
    for _ in range(300):
        events = chance.choices(list(kinds), list(kinds.values()), k=chance.randrange(16))
        World(script, admits=chance.random() < 0.9, held_as=chance.choice(["", "watched", "limited"])).play(
            events
        ).check(events)


@pytest.mark.parametrize(
    ("script", "events", "ending", "code", "cost"),
    [
        *((script, [], Ending.SERVED, "", EXACT) for script in WHOLE),
        ("error", [], Ending.PROVIDER_ERROR, "provider_429", 0),
        ("no reply", [], Ending.UNREACHABLE, "upstream_unreachable", "estimate"),
        ("no reply", ["advance", "deadline"], Ending.UNREACHABLE, "upstream_unreachable", 0),
        ("broken plain", [], Ending.BROKEN, "reply_broken", "estimate"),
        ("broken stream", [], Ending.BROKEN, "reply_broken", "estimate"),
        ("plain", ["advance"] * 2 + ["hang_up"], Ending.SERVED, "", EXACT),
        ("plain", ["advance"] * 2 + ["stop"], Ending.BROKEN, "reply_broken", "estimate"),
        ("plain", ["advance"] * 2 + ["fault"], Ending.FAULT, "internal_error", "estimate"),
        ("stream", ["advance", "hang_up"], Ending.HUNG_UP, "caller_hung_up", 0),
        ("stream", ["advance"] * 4 + ["hang_up"], Ending.HUNG_UP, "caller_hung_up", "estimate"),
        ("stream", ["advance"] * 4 + ["stall", "deadline"], Ending.HUNG_UP, "caller_hung_up", "estimate"),
        ("stream", ["advance"] * 5 + ["hang_up"], Ending.SERVED, "", EXACT),
        ("stored input", ["advance"] * 2 + ["hang_up"], Ending.SERVED, "", EXACT),
        ("runs on", ["advance"] * 4 + ["hang_up"], Ending.SERVED, "", EXACT),
        ("runs on", ["advance"] * 4 + ["cut"], Ending.SERVED, "", EXACT),
        ("background stream", ["advance"] * 2 + ["hang_up"], Ending.SERVED, "", EXACT),
        ("background stream", ["advance"] * 3 + ["hang_up"], Ending.SERVED, "", EXACT),
        ("background stream", ["advance"] * 2 + ["cut"], Ending.SERVED, "", EXACT),
        ("stream", ["advance", "cut"], Ending.CUT, "cut", 0),
        ("stream", ["advance"] * 4 + ["cut"], Ending.CUT, "cut", "estimate"),
    ],
)
def test_what_each_ending_is_charged(script, events, ending, code, cost):
    [(command, ended)] = World(script).play(events).settlements
    bill = command.bill
    assert (ended, bill.code, "estimate" if bill.estimated else bill.cost) == (ending, code, cost)


def charged(world, events):
    [(command, _)] = world.play(events).settlements
    return command.bill


def test_a_background_stream_that_is_left_once_it_has_an_id_keeps_its_hold():
    [(command, _)] = World("background stream").play(["advance"] * 4 + ["hang_up"]).settlements
    assert command.response_id == "resp_1"


@pytest.mark.parametrize(
    ("script", "is_read_on"),
    [
        ("unknown host", True),
        (("chat/completions", CHAT | {"stream": True, "web_search_options": {}}, STREAM), True),
        ("stream", False),
    ],
)
@pytest.mark.parametrize("steps", [2, 4])
def test_a_key_that_keeps_leaving_streams_that_may_run_on_is_charged_their_usage(script, is_read_on, steps):
    abandoned = AbandonedStreams()
    bills = [charged(World(script, abandoned=abandoned), ["advance"] * steps + ["hang_up"]) for _ in range(3)]
    assert [bill.output_tokens == 500 and not bill.code for bill in bills] == [False, is_read_on, is_read_on]


def after_a_cached_call(**how):
    world = World(("chat/completions", LONG_PROMPT, STREAM), held_as="watched", **how)
    world.verdict.latest = Latest(75_000, 5, 75_000, 0, 100_000)
    return world


def test_a_stream_that_is_cut_for_money_is_not_taken_to_have_read_the_cache():
    bill = charged(after_a_cached_call(), ["advance"] * 4 + ["cut"])
    assert (bill.code, bill.cache_read_tokens) == ("cut", 0) and bill.input_tokens >= 75_000


@pytest.mark.parametrize("steps", [2, 4])
def test_only_the_first_stream_left_after_a_cached_call_is_taken_to_have_read_the_cache(steps):
    abandoned, leave = AbandonedStreams(), ["advance"] * steps + ["hang_up"]
    first, answered, silent = (
        charged(after_a_cached_call(abandoned=abandoned), events) for events in (leave, leave, [*leave, "deadline"])
    )
    assert first.cache_read_tokens > 70_000
    assert (answered.cost, answered.estimated) == (EXACT, False)
    assert silent.cache_read_tokens == 0 and silent.input_tokens >= 75_000
    later = after_a_cached_call(abandoned=abandoned)
    later.verdict.latest = Latest(74_000, 9, 74_000, 0, 99_000)
    assert charged(later, leave).cache_read_tokens > 70_000


@pytest.mark.parametrize(("hold", "held_as"), [(5000 * DOLLAR, ""), (1, "watched")])
def test_a_fault_of_ours_charges_neither_a_huge_ceiling_nor_a_small_hold(hold, held_as):
    world = World("stream", held_as=held_as)
    world.verdict.hold = hold
    assert EXACT <= charged(world, ["advance"] * 4 + ["moment", "fault"]).cost <= 3 * EXACT


def test_the_last_event_waits_for_the_log():
    world = World("stream")
    while not world.settlements:
        world.advance()
    assert world.written == TEXT + ANSWERED
    world.advance()
    assert world.written.endswith(b"[DONE]\n\n")


@pytest.mark.parametrize(
    ("events", "alone", "ending"),
    [
        (["silence", "moment", "moment"], False, Ending.CUT),
        (["silence", "moment"], False, Ending.SERVED),
        (["silence", "moment", "moment"], True, Ending.SERVED),
        (["moment", "moment"], False, Ending.SERVED),
        (["cover", "silence", "moment", "moment"], False, Ending.SERVED),
    ],
)
def test_a_silent_ledger_cuts_only_a_stream_that_is_past_its_hold_and_has_company(events, alone, ending):
    world = World("stream", held_as="watched", alone=alone).play(["advance"] * 4 + events)
    assert world.settlements[0][1] is ending


@pytest.mark.parametrize(
    ("held_as", "events", "ending", "last"),
    [
        ("limited", [], Ending.REPEATED, "repeat"),
        ("limited", ["advance", "hang_up"], Ending.SERVED, "respond"),
        ("", [], Ending.SERVED, "respond"),
    ],
)
def test_a_reply_that_ends_at_our_limit_is_repeated_if_its_caller_still_waits(held_as, events, ending, last):
    world = World("at our limit", held_as=held_as).play(events)
    [(command, ended)] = world.settlements
    assert (ended, command.bill.cost, world.last[0][0]) == (ending, EXACT, last)
