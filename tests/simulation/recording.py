"""Audits what real processes did, from the records of their topics."""

from collections import defaultdict

import msgspec

from runbreaker.schemas.codec import ANSWERS, COMMANDS, EVENTS, MalformedError
from tests.simulation.auditor.state import require
from tests.simulation.witness import Witness

_encode = msgspec.msgpack.encode


def audit_recording(commands, replies, events, *, partition=0, partitions=1):
    """Audit one partition, and return its Auditor. Raises Violation.

    commands: (timestamp in milliseconds, value) for every record of the partition's command log, from offset 0.
    replies:  (key, value) for records of the reply topic, in any order. Some may be missing or repeated.
    events:   the values of that partition of the events topic, in any order, repeats included.

    Neither replies nor events name the command that caused them, so the log is replayed to line them up. The auditor
    judges the replay, and all that was published must be, byte for byte, what the replay gave.
    """
    witness, answered, receipted = Witness(partition, partitions), defaultdict(set), {}
    for time, value in commands:
        try:
            record = COMMANDS.decode(value or b"")
        except MalformedError as error:
            output = witness.reject(str(error), time)
        else:
            output = witness.apply(record, time)
            answered[record.sender].update(map(_encode, output.answers))
        for (sender, _), answers in output.others.items():
            answered[sender].update(map(_encode, answers))
        receipted |= {(receipt.org_id, receipt.seq): _encode(receipt) for receipt in output.receipts}

    for key, value in replies:
        reply = ANSWERS.decode(value)
        for answer in reply.answers if reply.partition == partition else ():
            require(_encode(answer) in answered[key.decode()], "replay differs", "no command gives", key, answer)

    unpublished = set(receipted)
    for value in events:
        for receipt in EVENTS.decode(value).receipts:
            name = receipt.org_id, receipt.seq
            require(receipted.get(name) == _encode(receipt), "replay differs", "no command gives", receipt)
            unpublished.discard(name)
    require(not unpublished, "receipt never published", sorted(unpublished)[:10])
    return witness.auditor
