"""What one model used, in the same terms for every API."""

from typing import Annotated

from msgspec import Meta, Struct

# A reply whose count is outside these bounds is not believed, and is charged as one with no usage.
Count = Annotated[int, Meta(ge=0, le=10**10)]


class Usage(Struct, gc=False):
    """input and output are totals. The cache counts are inside input, and cache_write_long is inside cache_write.

    modal holds the audio, image and video tokens inside those totals (input_audio includes cache_read_audio), and
    fees the units billed beside tokens. others are further model calls in the same reply; one with no model was made
    by this one's. doubt, if set, says why the counts are not certain. stated is the reply's own figure for
    its cost, and waived says that the provider does not bill these counts. usual is the media unit that the output
    is taken to be, which is its plain output unless it has a rate of its own.
    """

    model: str = ""
    tier: str = ""
    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_long: int = 0
    reasoning: int = 0
    us_only: bool = False
    modal: dict[str, int] | None = None
    fees: dict[str, int] | None = None
    others: "list[Usage] | None" = None
    doubt: str = ""
    stated: int = 0
    waived: bool = False
    usual: str = ""

    def units(self) -> dict[str, int]:
        """The counts split so that each token is in exactly one unit. Some may be 0."""
        units = {"input": self.input, "output": self.output}
        if self.cache_read or self.cache_write:
            units["input"] = max(0, self.input - self.cache_read - self.cache_write)
            units["cache_read"] = self.cache_read
            units["cache_write"] = self.cache_write
            _move(units, "cache_write", "cache_write_long", self.cache_write_long)
        if self.modal:
            for kind in ("audio", "image", "video"):
                cached = _move(units, "cache_read", f"cache_read_{kind}", self.modal.get(f"cache_read_{kind}", 0))
                _move(units, "input", f"input_{kind}", self.modal.get(f"input_{kind}", 0) - cached)
                _move(units, "output", f"output_{kind}", self.modal.get(f"output_{kind}", 0))
        if self.fees:
            units.update(self.fees)
        return units


def _move(units: dict[str, int], whole: str, part: str, count: int) -> int:
    count = min(count, units.get(whole, 0))
    if count <= 0:
        return 0
    units[whole] -= count
    units[part] = count
    return count
