"""Steps the clock of chosen processes with libfaketime, as a bad time server would step a machine's."""

from pathlib import Path

import pytest


class SteppedClock:
    """Give `variables` to a process. Its monotonic clocks stay true.

    `lazy` suits a process that asks the time all the time: it then notices a step up to a second late.
    """

    def __init__(self, folder, *, lazy=False):
        library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
        if library is None:
            pytest.skip("libfaketime is not installed; `make test` installs it on Debian")
        self._file = folder / "clock"
        self.set_ahead(0)
        self.variables = {
            "LD_PRELOAD": str(library),
            "FAKETIME_TIMESTAMP_FILE": str(self._file),
            "FAKETIME_CACHE_DURATION" if lazy else "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",  # with it, a JVM spins in each timed wait
        }

    def set_ahead(self, seconds):
        self._file.with_suffix(".new").write_text(f"{seconds:+}\n")
        self._file.with_suffix(".new").replace(self._file)
