"""Waiting for the decision on a paused run. A check waits at the edge, so it is simply asked again. No I/O."""

import copy
import math
import time
from datetime import timedelta
from typing import Final

from runbreaker.client.errors import Refusal, RunPaused
from runbreaker.client.transport import Endpoint

_BETWEEN_CHECKS: Final = 2.0  # matters where the policy lets no call wait
_SHORTEST_TRY: Final = 1.0


class PauseWait:
    def __init__(self, endpoint: Endpoint, timeout: float | timedelta | None) -> None:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        self._deadline = math.inf if seconds is None else time.monotonic() + seconds
        self._endpoint = endpoint

    def endpoint(self) -> Endpoint:
        """The endpoint, with its timeout shortened so that one try does not outlast the wait."""
        left = self._deadline - time.monotonic()
        if left >= self._endpoint.timeout:
            return self._endpoint
        last = copy.copy(self._endpoint)
        last.timeout, last.retries = max(left, _SHORTEST_TRY), 0
        return last

    def delay_after(self, refusal: Refusal) -> float:
        """Seconds until the next check. Raises if there is to be none."""
        if not isinstance(refusal, RunPaused) and not isinstance(refusal.__cause__, TimeoutError):
            raise refusal
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise RunPaused("No decision on the run came in the time allowed.", "run_paused") from None
        return min(_BETWEEN_CHECKS, left)
