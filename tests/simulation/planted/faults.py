"""How a bug is planted: at the ledger's boundary, so that no change of the ledger's own source can outdate it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
from msgspec.structs import replace

from runbreaker.schemas.answers import Verdict
from runbreaker.schemas.commands import Admit, Hold, Request
from runbreaker.schemas.events import Receipt, chain_hash
from runbreaker.schemas.fields import call_id_of
from runbreaker.schemas.levels import LEVEL
from tests.simulation.auditor import Violation, access
from tests.simulation.simulator import Simulation
from tests.simulation.witness import Witness

COMMANDS = 2000  # for each seed that is tried


@dataclass
class Scene:
    """One command, and what the ledger made of it. `memory` is the bug's own, and lasts for the simulation."""

    auditor: object
    memory: dict
    sender: str
    command: object
    effects: list = field(default_factory=list)
    directory: list = field(default_factory=list)
    rows: list = field(default_factory=list)

    @property
    def org(self):
        return self.auditor.orgs.get(getattr(self.command, "org_id", ""))

    def call(self, call_id):
        """As the auditor knew it before this command."""
        return next(filter(None, (org.find(call_id) for org in self.auditor.orgs.values())), None)

    def receipts(self, *kinds):
        return [each for each in self.effects if type(each) is Receipt and each.kind in kinds]


@dataclass(frozen=True)
class Bug:
    """`hears(scene)` gives the command that the ledger executes in place of the true one, and `says(scene)` changes
    what the auditor is shown. `times(memory, record, time)` gives the record and time that the ledger is handed.
    `wraps(monkeypatch)` is for what lies around the ledger. All but the last act only once `level` is adopted."""

    caught_as: str
    hears: Callable | None = None
    says: Callable | None = None
    times: Callable | None = None
    wraps: Callable | None = None
    level: int = LEVEL

    def shows_after(self, seed, most=2 * COMMANDS):
        """How many commands it takes the auditor to catch it on this seed, or None."""
        with pytest.MonkeyPatch.context() as monkeypatch:
            if self.wraps:
                self.wraps(monkeypatch)
            witness = _FaultyWitness(self, most)
            simulation = Simulation(seed, self.level, witness, restarts=self.caught_as == "replay differs")
            try:
                simulation.run(COMMANDS)
            except _TooLateError:
                pass
            except Violation as violation:
                if violation.rule == self.caught_as:
                    return simulation.broker.commands
        return None


class _TooLateError(Exception):
    pass


class _FaultyWitness(Witness):
    def __init__(self, bug, most):
        super().__init__()
        self._bug, self._memory, self._commands_left = bug, {}, most

    def handed(self, record, time):
        self._commands_left -= len(record.commands)
        if self._commands_left < 0:
            raise _TooLateError
        return self._bug.times(self._memory, record, time) if self._acts(self._bug.times) else (record, time)

    def heard(self, sender, command):
        if self._acts(self._bug.hears):
            return self._bug.hears(Scene(self.auditor, self._memory, sender, command)) or command
        return command

    def show(self, sender, command, effects, directory, rows):
        if self._acts(self._bug.says):
            scene = Scene(self.auditor, self._memory, sender, command, list(effects), directory, rows)
            self._bug.says(scene)
            effects = effects if scene.effects == effects else self._chained(scene.effects)
            directory, rows = scene.directory, scene.rows
        super().show(sender, command, effects, directory, rows)

    def _acts(self, hook):
        return hook and self.level == self._bug.level

    def _chained(self, effects):
        """A ledger with the bug would have hashed its receipts as they are."""
        heads = {org.id: (org.seq, org.hash) for org in self.auditor.orgs.values()}
        for index, each in enumerate(effects):
            if type(each) is Receipt:
                seq, previous = heads.get(each.org_id, (0, ""))
                effects[index] = receipt = replace(each, seq=seq + 1)
                receipt.hash = chain_hash(previous, receipt)
                heads[each.org_id] = receipt.seq, receipt.hash
        return effects


def always(*_):
    return True


def run_of(scene):
    return scene.org.runs.get(access.run_id_of(scene.command)) if isinstance(scene.command, Request) else None


def queued_on(test):
    """A model call is told to wait, and `test` holds of its run."""

    def when(verdict, scene):
        run = type(scene.command) is Admit and run_of(scene)
        return verdict.outcome == "queued" and run and test(run)

    return when


def refused(code, detail=None):
    return lambda verdict, _: verdict.code == code and detail in (None, verdict.detail)


def _changed(value, scene, changes):
    return replace(value, **{name: new(value, scene) if callable(new) else new for name, new in changes.items()})


def misreads(kind, when=always, /, **changes):
    """Here and below, `when` and any change that is a function are given the message and the scene."""

    def hears(scene):
        if isinstance(scene.command, kind) and when(scene.command, scene):
            return _changed(scene.command, scene, changes)
        return None

    return hears


def receipts(kind, when=always, /, **changes):
    """Changes those receipts, or with no changes leaves them out."""

    def says(scene):
        for receipt in scene.receipts(kind):
            if when(receipt, scene):
                index = scene.effects.index(receipt)
                scene.effects[index : index + 1] = [_changed(receipt, scene, changes)] if changes else []

    return says


def answers(kind, when=always, /, **changes):
    """Changes those answers, or with no changes leaves them out."""

    def says(scene):
        for each in list(scene.effects):
            if type(each) is tuple and type(each[1]) is kind and when(each[1], scene):
                index = scene.effects.index(each)
                scene.effects[index : index + 1] = [(each[0], _changed(each[1], scene, changes))] if changes else []

    return says


def unlists(kind, removals):
    """The directory never hears of a kind of row, or of its removal."""

    def says(scene):
        scene.directory = [
            (name, entry) for name, entry in scene.directory if f"/{kind}/" not in name or (entry is None) != removals
        ]

    return says


def admits(when):
    """The command's own request goes ahead where `when(verdict, scene)` holds of the verdict that kept it back."""

    def says(scene):
        command = scene.command
        for sender, verdict in (each for each in scene.effects if type(each) is tuple and type(each[1]) is Verdict):
            own = (sender, verdict.counter) == (scene.sender, getattr(command, "counter", None))
            if own and verdict.outcome != "admitted" and when(verdict, scene):
                hold = command.quote.estimate if type(command) is Admit else 0
                hold = command.amount if type(command) is Hold else hold
                admitted = Verdict(verdict.counter, "admitted", call_id_of(sender, verdict.counter), hold)
                scene.effects = [*scene.receipts("opened"), (sender, admitted)]
                return

    return says
