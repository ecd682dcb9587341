"""Checks a ledger from the outside: from commands, answers and receipts alone. It imports nothing of the ledger."""

from tests.simulation.auditor.audit import Auditor
from tests.simulation.auditor.state import Violation

__all__ = ["Auditor", "Violation"]
