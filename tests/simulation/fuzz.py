"""Commands drawn from the schema alone: any value that decoding lets through, with a liking for the extremes."""

import random
from functools import cache
from typing import get_args

from msgspec import inspect

from runbreaker.schemas import commands as c
from runbreaker.schemas.directory import KeyEntry
from runbreaker.schemas.fields import MAX_TIME
from runbreaker.schemas.levels import LEVEL, fields_at, fits
from runbreaker.schemas.money import MAX_AMOUNT

# Few names, so that commands meet each other's runs, keys and calls.
IDS = ["a", "a", "a", "a", "a", "b", "a-1", "_" * 64]
RUN_IDS = ["", "a", "a/b", "~" * 128]
TEXTS = ["", "", "a", "a", "b", "a/a", "#0", "\0", "é\n😀"]
NUMBERS = [0, 1, 2, 3, 256, 10**6, 10**7, 10**9]
BY_FIELD = {
    "timezone": ["UTC", "Pacific/Kiritimati", "Atlantic/Azores", "Factory", "../UTC", ""],
    "fields": [*([name] for name in fields_at("Policy", LEVEL)), fields_at("Policy", 1), ["__class__"], []],
    "unbounded": ["", "", "", "tools"],
    "unpriced": [False] * 20 + [True],
    "batch": [False] * 5 + [True],
    "token_hash": ["a", "b"],
    "hash": ["a", "a", "b"],
    "key_id": ["a", "a", "a", "b", "a-1"],
}
OFTEN = [
    c.Admit,
    c.Admit,
    c.Admit,
    c.Settle,
    c.Hold,
    c.Charge,
    c.SettleHold,
    c.Confirm,
    c.Correct,
    c.OpenRun,
    c.Heartbeat,
]
type_info = cache(inspect.type_info)
GAPS = [0] * 20 + [1, 50, 500, 2000] * 40 + [-5000, 61_000, 86_400_000, 32 * 86_400_000]


@cache
def exists_at(kind, level):
    try:
        return fields_at(kind.__name__, level) is not None
    except KeyError:
        return False


class Fuzzer:
    """Draws only what `level` can say."""

    def __init__(self, seed, level=LEVEL):
        self.level = level
        self._rng = random.Random(seed)
        self._time = self._rng.choice([0, 1_790_000_000_000])
        self._issued = 0
        self._sender = "a"

    def opening(self, spent):
        """A record that makes an organization and a key, and charges `spent` times the largest amount."""
        org, key = self._command([c.CreateOrg]), self._command([c.CreateKey])
        charges = [c.Charge(org_id="a", key_id="a", amount=MAX_AMOUNT) for _ in range(spent)]
        org.org_id = key.org_id = key.key.id = "a"
        for counter, command in enumerate([org, key, *charges], 1):
            command.counter = counter
        org.owner.role, key.key.expires_at, key.key.require_tags = "owner", 0, []
        return c.Commands("first", 0, [c.AdoptRules(self.level), org, key, *charges]), self._time

    def record(self):
        """The next record, with its time."""
        rng = self._rng
        self._time = max(self._time + rng.choice(GAPS), 0)
        if rng.random() < 0.05:
            self._sender = rng.choice(IDS) if rng.random() < 0.3 else f"edge{self._issued}"
        commands = [self._command([*get_args(c.Command), *OFTEN * 3]) for _ in range(rng.choice([0, 1, 1, 5]))]
        clock = rng.choice([self._time] * 20 + [0, 1, MAX_TIME]) if self.level > 1 else 0
        return c.Commands(self._sender, rng.choice([0, 2**32]), commands, clock), self._time

    def _command(self, kinds):
        while True:
            kind = self._rng.choice(kinds)
            if exists_at(kind, self.level):
                command = self._draw(type_info(kind))
                if fits(command, self.level):
                    return command

    def _counter(self):
        roll = self._rng.random()
        self._issued += roll < 0.5
        return self._issued if roll < 0.7 else max(self._issued - self._rng.randrange(6), 0)

    def _field(self, kind, field):
        rng, name = self._rng, field.name
        if name == "key_id" and kind is c.RevokeKey and rng.random() < 0.98:
            return "b"
        if name in ("key_id", "parent_id") and kind in (c.SetCap, c.RunTerms) and rng.random() < 0.5:
            return ""
        if name == "fields" and kind is c.EditKey:
            return rng.sample([*KeyEntry.__struct_fields__, "__class__"], rng.choice([0, 1, 1, 1, 2]))
        if name in ("token", "require_tags", "expires_at") and rng.random() < 0.85:  # or little would be admitted
            return {"token": None, "require_tags": [], "expires_at": 0}[name]
        if name == "version":
            return rng.choice([0, self.level])  # a later one stops the worker, as it should
        if name in BY_FIELD and (kind, name) != (c.Defer, "batch"):
            return rng.choice(BY_FIELD[name])
        if name in ("counter", "issued", "beat") and rng.random() < 0.98:
            return self._counter()
        if name == "open":
            return [self._counter() for _ in range(rng.randrange(8))]
        if name in ("hold_id", "call_id") and rng.random() < 0.7:
            return f"{self._sender}-{self._counter()}"[:256]
        return self._draw(field.type)

    def _draw(self, kind):
        rng = self._rng
        match kind:
            case inspect.StructType():
                known = fields_at(kind.cls.__name__, self.level)
                return kind.cls(
                    **{each.name: self._field(kind.cls, each) for each in kind.fields if each.name in known}
                )
            case inspect.UnionType():
                return self._draw(rng.choice(kind.types))
            case inspect.LiteralType():
                return rng.choice(kind.values)
            case inspect.BoolType():
                return rng.random() < 0.3
            case inspect.NoneType():
                return None
            case inspect.IntType():
                least = kind.gt + 1 if kind.gt is not None else -(2**63) if kind.ge is None else kind.ge
                most = 2**63 - 1 if kind.le is None else kind.le
                return min(max(rng.choice([least, most, most, most - 1, *NUMBERS]), least), most)
            case inspect.StrType(pattern=None):
                return rng.choice([*TEXTS, "😀" * (kind.max_length or 1000)]) or "a" * (kind.min_length or 0)
            case inspect.StrType() if "!-~" in kind.pattern and rng.random() < 0.8:
                return f"run{self._issued // 30 - rng.randrange(3)}"  # runs close, so new ones must keep coming
            case inspect.StrType():
                return rng.choice(RUN_IDS if "!-~" in kind.pattern else IDS)
            case inspect.ListType():
                return [self._draw(kind.item_type) for _ in range(rng.randrange(4))]
            case inspect.DictType():
                return {self._draw(kind.key_type): self._draw(kind.value_type) for _ in range(rng.randrange(4))}
        raise NotImplementedError(kind)
