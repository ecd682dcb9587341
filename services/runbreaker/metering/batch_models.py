"""Tells which model each request of a batch asked for. A result has only its id, and the name that served it.

The ledger keeps little for a batch. So each model keeps as many of its requests' ids as fit, and the other results go
with those that name the same served model.
"""

from base64 import b64encode
from collections.abc import Callable
from hashlib import blake2b
from typing import Final

import msgspec
from msgspec.structs import replace

from runbreaker.metering.pricing.billing import BillSum
from runbreaker.metering.wire.body import InvalidBodyError
from runbreaker.schemas.commands import Bill

_ROOM: Final = 1000  # bytes
_DIGEST: Final = 6  # characters
_MORE: Final = "~"  # ends the ids of a model that had more requests than these


def _digest(custom_id: str) -> str:
    return b64encode(blake2b(custom_id.encode(), digest_size=6).digest()).decode()[:_DIGEST]


class AskedModels:
    def __init__(self) -> None:
        self._digests: dict[str, list[str]] = {}

    def add(self, model: str, custom_id: str) -> None:
        digests = self._digests.setdefault(model, [])
        if len(digests) * _DIGEST <= _ROOM:
            digests.append(_digest(custom_id))

    def packed(self) -> dict[str, str]:
        """Each model with the digests of its ids, or nothing if there is only one model."""
        if len(self._digests) < 2:
            return {}
        room = (_ROOM - len(msgspec.json.encode(dict.fromkeys(self._digests, _MORE)))) // _DIGEST
        if room < len(self._digests):
            raise InvalidBodyError(
                f"The batch names {len(self._digests)} models, which is too many to price. Split it."
            )
        packed: dict[str, str] = {}
        for model, digests in sorted(self._digests.items(), key=lambda entry: len(entry[1])):
            kept = digests[: room // (len(self._digests) - len(packed))]
            packed[model] = "".join(kept) + _MORE * (len(kept) < len(digests))
            room -= len(kept)
        return packed


class ResultsByModel:
    """Adds results to `total`, each priced as the model that its request asked for."""

    def __init__(self, packed: dict[str, str], total: BillSum) -> None:
        self._total = total
        self._models = {
            ids[at : at + _DIGEST]: model for model, ids in packed.items() for at in range(0, len(ids) - 1, _DIGEST)
        }
        self._with_more = [model for model, ids in packed.items() if ids.endswith(_MORE)] or list(packed)
        self._served_as: dict[str, set[str]] = {}  # by the model that was asked for
        self._unplaced: dict[str, dict[str, BillSum]] = {}  # by the served name, priced as each possible model

    def add(self, custom_id: str, bill_as: Callable[[str], Bill]) -> None:
        if (model := self._models.get(_digest(custom_id))) is not None:
            self._total.add(bill := bill_as(model))
            self._served_as.setdefault(model, set()).add(bill.model)
            return
        bills = {model: bill_as(model) for model in self._with_more}
        served = bills[self._with_more[0]].model
        if served not in self._unplaced:
            self._unplaced[served] = {model: BillSum(served) for model in bills}
        for model, bill in bills.items():
            self._unplaced[served][model].add(bill)

    def end(self) -> None:
        for served, sums in self._unplaced.items():
            possible = [model for model in sums if served in self._served_as.get(model, (served,))] or list(sums)
            bills = sorted((sums[model].bill() for model in possible), key=lambda bill: bill.cost)
            self._total.add(replace(bills[-1], estimated=bills[-1].estimated or bills[0].cost < bills[-1].cost))
        self._unplaced.clear()
