"""Counts failed sign-ins for each client address."""

import ipaddress
import math
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Final

from aiohttp import web

MAX_FAILURES: Final = 20
WINDOW_SECONDS: Final = 60
MAX_ADDRESSES: Final = 10_000
SHORT_TOKEN: Final = 20  # only an operator can choose one under this; generated tokens are far longer


class Attempts:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._windows: OrderedDict[str, tuple[float, int]] = OrderedDict()  # address: (end, failures)
        self._trusted: set[str] = set()

    def allows(self, address: str, valid_token: str) -> bool:
        """Past the limit, a token that could be a lucky guess works only from where it has worked before."""
        if len(valid_token) >= SHORT_TOKEN or address in self._trusted:
            return True
        if self.wait(address):
            return False
        if len(self._trusted) < MAX_ADDRESSES:
            self._trusted.add(address)
        return True

    def wait(self, address: str) -> int:
        """Seconds until this address's failures are forgotten, if it has had too many; else 0."""
        end, failures = self._windows.get(address, (0, 0))
        return max(0, math.ceil(end - self._clock())) if failures >= MAX_FAILURES else 0

    def failed(self, address: str) -> None:
        now = self._clock()
        end, failures = self._windows.pop(address, (now, 0))
        self._windows[address] = (end, failures + 1) if end > now else (now + WINDOW_SECONDS, 1)
        if len(self._windows) > MAX_ADDRESSES:
            self._windows.popitem(last=False)


def client_address(request: web.BaseRequest, proxies: int) -> str:
    """Who is asking. Only the entries that our own proxies appended to X-Forwarded-For can be believed."""
    forwarded = [hop.strip() for line in request.headers.getall("X-Forwarded-For", ()) for hop in line.split(",")]
    hops = [*forwarded, request.remote or ""]
    try:
        address = ipaddress.ip_address(hops[max(0, len(hops) - 1 - proxies)])
    except ValueError:
        return request.remote or ""
    if isinstance(address, ipaddress.IPv6Address):
        # One customer holds a whole /64.
        return str(address.ipv4_mapped or ipaddress.IPv6Network((int(address), 64), strict=False))
    return str(address)
