"""The time of day, steadied: a step of the machine's clock is believed only once it has lasted."""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Final

DOUBT_SECONDS: Final = 30
_STEP_SECONDS: Final = 1  # a smaller change is followed at once
# Both count the time that the machine is asleep: BOOTTIME on Linux, and MONOTONIC on macOS, which lacks the other.
_uptime: Final = partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))

logger = logging.getLogger(__name__)


class SteadyClock:
    """Call it for Unix seconds."""

    def __init__(self, wall: Callable[[], float] = time.time, uptime: Callable[[], float] = _uptime) -> None:
        self._wall = wall
        self._uptime = uptime
        self._offset = wall() - uptime()
        self._doubted: tuple[float, float] | None = None  # the offset after a jump, and the uptime at the jump

    def __call__(self) -> float:
        uptime = self._uptime()
        offset = self._wall() - uptime
        if self._uptime() - uptime > _STEP_SECONDS / 2:  # this process was paused between the two readings
            return self()
        step = offset - self._offset
        if abs(step) <= _STEP_SECONDS:
            if self._doubted is not None:
                logger.warning("This machine's clock is right again. Its step was ignored.")
            self._offset, self._doubted = offset, None
        elif self._doubted is None or abs(offset - self._doubted[0]) > _STEP_SECONDS:
            logger.warning("This machine's clock jumped by %+.0f s. Ignoring it for %d s.", step, DOUBT_SECONDS)
            self._doubted = offset, uptime
        elif uptime - self._doubted[1] >= DOUBT_SECONDS:
            logger.warning("This machine's clock has kept its jump of %+.0f s. Following it.", step)
            self._offset, self._doubted = offset, None
        return uptime + self._offset


steady_time: Final = SteadyClock()
