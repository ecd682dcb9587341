"""The period and the keys that a query is about."""

from collections.abc import Collection
from typing import Any, Final

from msgspec import Struct

from runbreaker.schemas.fields import MAX_TIME

OF_KEYS: Final = "({all_keys:Bool} OR has({key_ids:Array(String)}, key_id))"


class Scope(Struct, frozen=True):
    """From start up to but not at end, and of these keys. None sets no bound."""

    start: int | None = None
    end: int | None = None
    key_ids: Collection[str] | None = None

    def parameters(self) -> dict[str, Any]:
        return {
            "start": min(max(self.start or 0, 0), MAX_TIME),
            "end": MAX_TIME if self.end is None else min(max(self.end, 0), MAX_TIME),
            "all_keys": self.key_ids is None,
            "key_ids": list(self.key_ids or ()),
        }


EVERYTHING: Final = Scope()
