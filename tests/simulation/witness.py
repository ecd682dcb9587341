"""A second ledger, never restarted, which shows the auditor what each command of a record caused."""

from runbreaker.ledger.machine import Ledger
from runbreaker.ledger.store import MemoryStore
from runbreaker.schemas.commands import Tick
from tests.simulation.auditor import Auditor
from tests.simulation.auditor.books import require


class Witness(Ledger):
    """Its output is the ledger's own. It only notes how far that had grown before each command."""

    def __init__(self, partition=0, partitions=1):
        super().__init__(MemoryStore(), partition, partitions)
        self.auditor = Auditor()

    def apply(self, record, time):
        self._record, self._time, self._command = record, time, Tick()
        self._answers_shown, self._receipts_shown = {}, 0
        output = super().apply(record, time)
        self._show(output)
        due, expiry = self.next_due(), self.auditor.next_expiry()
        require(expiry is None or (due is not None and due <= expiry), "run did not expire", "no tick is due", expiry)
        return output

    def reject(self, reason, time):
        output = super().reject(reason, time)
        self.auditor.observe_rejection(output.receipts)
        return output

    def _execute(self, command):
        if type(command) is not Tick:  # time has passed already, before the record's first command
            self._show(self._state.output)
            self._command = command
        super()._execute(command)

    def _show(self, output):
        answers, shown = [], self._answers_shown
        for address, given in (((self._record.sender, None), output.answers), *output.others.items()):
            answers += [(address[0], answer) for answer in given[shown.get(address, 0) :]]
            shown[address] = len(given)
        receipts, self._receipts_shown = output.receipts[self._receipts_shown :], len(output.receipts)
        self.auditor.observe(self._time, self._record.sender, self._command, answers, receipts, output.runs)
