"""A second ledger, never restarted, which shows the auditor what each command of a record caused."""

from runbreaker.ledger.machine import Ledger
from runbreaker.schemas.commands import Tick
from tests.simulation.auditor import Auditor
from tests.simulation.auditor.state import require
from tests.support.memory_store import MemoryStore


class Witness(Ledger):
    """Its output is the ledger's own. It only notes the order in which that grew."""

    def __init__(self, partition=0, partitions=1):
        super().__init__(MemoryStore(), partition, partitions)
        self.auditor = Auditor()
        self._give_answer, self._state.answer = self._state.answer, self._note_answer

    def apply(self, record, time):
        self._record, self._stamp, self._command = record, time, None
        self._effects, self._receipts_shown, self._rows_shown = [], 0, 0
        output = super().apply(*self.handed(record, time))
        self._show()
        due, expiry = self.next_due(), self.auditor.next_expiry()
        require(expiry is None or (due is not None and due <= expiry), "run did not expire", "no tick is due", expiry)
        return output

    def reject(self, reason, time):
        output = super().reject(reason, time)
        self.auditor.observe_rejection(output.receipts)
        return output

    # A planted bug overrides these three.

    def handed(self, record, time):
        return record, time

    def heard(self, sender, command):
        return command

    def show(self, sender, command, effects, directory, rows):
        self.auditor.observe(sender, command, effects, directory, rows)

    def _execute(self, command):
        if type(command) is not Tick:  # time has passed already, before the record's first command
            self._show()
            self._command = command
        super()._execute(self.heard(self._record.sender, command))

    def _note_answer(self, sender, answer):
        self._note_receipts()
        self._effects.append((sender, answer))
        self._give_answer(sender, answer)

    def _note_receipts(self):
        receipts = self._state.output.receipts
        self._effects += receipts[self._receipts_shown :]
        self._receipts_shown = len(receipts)

    def _show(self):
        record, output = self._record, self._state.output
        if self._command is None:
            self.auditor.observe_time(self._state.head.now, self._stamp, record.clock)
        self._note_receipts()
        directory, self._rows_shown = output.directory[self._rows_shown :], len(output.directory)
        effects, self._effects = self._effects, []
        self.show(record.sender, self._command or Tick(), effects, directory, output.runs)
