"""No command that decodes may stop a worker: it would stop every worker that came to it, for good."""

import msgspec
import pytest

from runbreaker.ledger.machine import Ledger
from runbreaker.schemas.answers import Answers
from runbreaker.schemas.codec import ANSWERS, COMMANDS, DIRECTORY, EVENTS, TRIPS
from runbreaker.schemas.directory import DirectoryRow
from runbreaker.schemas.events import Events
from runbreaker.schemas.levels import LEVEL
from runbreaker.schemas.money import MAX_AMOUNT
from runbreaker.schemas.trips import budget_line, cloudevent_attributes, trip_of
from tests.simulation.fuzz import Fuzzer
from tests.support.memory_store import MemoryStore


def messages_of(output):
    for answers in output.answers, *output.others.values():
        yield ANSWERS, Answers(0, answers)
    yield EVENTS, Events(output.receipts, output.runs)
    yield from ((DIRECTORY, DirectoryRow(entry)) for _, entry in output.directory if entry)
    yield from ((TRIPS, trip_of(receipt)) for receipt in output.receipts if receipt.event)


def fuzz(seed, records, level, spent=0):
    """Returns the kinds of receipt that were made."""
    fuzzer, store, kinds = Fuzzer(seed, level), MemoryStore(), set()
    steady, restored = Ledger(MemoryStore()), Ledger(store)
    misled = False
    for number in range(records):
        record, time = fuzzer.record() if number else fuzzer.opening(spent)
        data = COMMANDS.encode(record, level)
        output = steady.apply(COMMANDS.decode(data), time)
        assert msgspec.msgpack.encode(restored.apply(COMMANDS.decode(data), time)) == msgspec.msgpack.encode(output)
        for codec, message in messages_of(output):
            assert codec.decode(codec.encode(message, level)) == message
        for receipt in output.receipts:
            kinds.add(receipt.kind)
            assert receipt.kind != "tripped" or budget_line(receipt).startswith("[BUDGET] run ")
            assert not receipt.event or cloudevent_attributes(trip_of(receipt))["type"] == receipt.event
        # A made-up original can take back money that the ledger then lets another correction take back again.
        misled |= any(getattr(command, "original", None) for command in record.commands) and "corrected" in kinds
        assert misled or all(0 <= row.own_spent <= row.spent and row.held >= 0 for row in output.runs)
        if number % 7 == 0:
            store.write(restored.checkpoint().rows)
            restored = Ledger(store)
    return kinds


@pytest.mark.parametrize(("first_seed", "level"), [(0, 1), (10, 2), (20, LEVEL), (30, LEVEL)])
def test_any_valid_command_is_applied_and_its_output_encodes(first_seed, level):
    kinds = set().union(*(fuzz(seed, 400, level) for seed in range(first_seed, first_seed + 10)))
    assert kinds >= {"opened", "served", "charged", "refused", "tripped", "cap_reached", "rejected"}


def test_so_too_when_spend_would_pass_64_bits():
    assert "served" in fuzz(0, 1000, LEVEL, spent=2**63 // MAX_AMOUNT + 1)
