"""Bugs in what keeps a bill within its bound: ceilings, watched streams, cuts and limited calls."""

from msgspec.structs import replace

from runbreaker.schemas import commands as c
from runbreaker.schemas.answers import Verdict
from runbreaker.schemas.fields import call_id_of
from tests.simulation.auditor import room
from tests.simulation.model.broker import Broker
from tests.simulation.model.calls import ModelCall, Shape
from tests.simulation.model.tenant import TOKEN
from tests.simulation.planted.faults import Bug, admits, answers, misreads, queued_on, refused

OVERSPENT = "the bill passed its bound"


def blind_to(test):
    """The ledger takes those streams to have cost nothing so far."""

    def progress(heartbeat, scene):
        calls = [(each, scene.call(call_id_of(scene.sender, each.counter))) for each in heartbeat.progress]
        return [replace(each, spent=0) if call and test(call) else each for each, call in calls]

    return Bug(OVERSPENT, misreads(c.Heartbeat, progress=progress))


def edges_hear(change):
    """`change` gives what an edge makes of a verdict, or None if it overlooks that."""

    def wraps(monkeypatch):
        reply = Broker._reply

        def changed(broker, name, given, *more):
            heard = (change(each) if type(each) is Verdict else each for each in given)
            reply(broker, name, list(filter(None, heard)), *more)

        monkeypatch.setattr(Broker, "_reply", changed)

    return wraps


def quotes_an_assumed_output(monkeypatch):
    make = Shape.__init__

    def assuming(shape, world, quote):
        make(shape, world, quote)
        shape.quote = replace(shape.quote, worst=quote.estimate)

    monkeypatch.setattr(Shape, "__init__", assuming)


def counts_only_what_it_sees(monkeypatch):
    report = ModelCall.report

    def once_it_writes(call):
        if call.reply.written(call.now) >= call.reply.prompt.hidden:
            report(call)

    monkeypatch.setattr(ModelCall, "report", once_it_writes)


def cuts_covered(alone):
    def when(verdict, scene):
        return type(scene.command) is c.Heartbeat and verdict.outcome == "admitted" and verdict.alone == alone

    return answers(Verdict, when, outcome="refused", cut=True, code="budget_exceeded", scope="run", window="run")


def covers_without_room(scene):
    for progress in scene.command.progress if type(scene.command) is c.Heartbeat else ():
        call = scene.call(call_id_of(scene.sender, progress.counter))
        if call and call.watched and not call.cut and not call.alone:
            hold = max(progress.hold, progress.spent)
            scene.effects.insert(0, (scene.sender, Verdict(progress.counter, "admitted", call.id, hold)))


def only_ceilings_fill(run):
    return run.holds == "learned" and run.spent + run.held < run.budget and room.at_least(run) < 2 * run.budget


BUGS = {
    "no stream is cut at a run's line": blind_to(lambda call: len(call.chain) == 1),
    "no stream is cut at an ancestor's line": blind_to(lambda call: len(call.chain) > 1),
    "no stream is cut at a cap": blind_to(lambda call: not call.chain),
    "no stream is cut under learned holds": blind_to(lambda call: call.chain and call.chain[0].holds == "learned"),
    "an edge overlooks cuts at a line": Bug(
        OVERSPENT, wraps=edges_hear(lambda verdict: None if verdict.cut and verdict.scope else verdict)
    ),
    "an edge overlooks a stop": Bug(
        "a stop came late", wraps=edges_hear(lambda verdict: None if verdict.cut and not verdict.scope else verdict)
    ),
    "a limited call is sent without its limit": Bug(
        OVERSPENT,
        wraps=edges_hear(lambda verdict: replace(verdict, held_as="") if verdict.held_as == "limited" else verdict),
    ),
    "a call with no output limit is held at an assumed one": Bug(OVERSPENT, wraps=quotes_an_assumed_output),
    "hidden reasoning is not reported": Bug(OVERSPENT, wraps=counts_only_what_it_sees),
    "a stream that is never cut counts only its hold": Bug(
        "admitted without room",
        misreads(
            c.Admit,
            lambda admit, _: 0 < admit.quote.opening < admit.quote.worst,
            quote=lambda admit, _: replace(admit.quote, worst=admit.quote.opening + TOKEN),
        ),
    ),
    "learned holds let any number of ceilings in": Bug(
        "admitted without room", says=admits(queued_on(lambda run: only_ceilings_fill(run) and not run.parent))
    ),
    "learned holds loosen an ancestor": Bug(
        "admitted without room",
        says=admits(queued_on(lambda run: run.holds == "learned" and run.parent and not run.held)),
    ),
    "a tool's hold need not fit": Bug("admitted without room", says=admits(refused("budget_exceeded", "above_limit"))),
    "a stop cuts no stream": Bug(
        "a stream was not told of its cut",
        says=answers(Verdict, lambda verdict, scene: verdict.cut and type(scene.command) is c.Stop),
    ),
    "a cut is told only once": Bug(
        "a stream was not told of its cut",
        says=answers(Verdict, lambda verdict, scene: verdict.cut and scene.call(verdict.call_id).cut),
    ),
    "a lone stream is cut at the line": Bug("a lone stream was cut for money", says=cuts_covered(alone=True)),
    "a lone stream may be cut when the ledger is silent": Bug(
        "a lone stream was cut for money", says=answers(Verdict, alone=False)
    ),
    "a stream is cut while there is room": Bug("cut below the line", says=cuts_covered(alone=False)),
    "a stream is told of room that is not there": Bug("wrong cover", says=covers_without_room),
    "a lone call is limited": Bug(
        "a call was changed needlessly",
        says=answers(
            Verdict,
            lambda verdict, scene: type(scene.command) is c.Admit and scene.command.quote.limited,
            held_as="limited",
        ),
    ),
    "a repeat counts towards max_calls": Bug("wrong row", misreads(c.Admit, repeat=False)),
}
