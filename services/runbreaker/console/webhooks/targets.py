"""Which addresses a webhook may reach. A member picks the URL, so it must not become a way into our own network."""

import asyncio
import errno
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any, Final

_LOOKUP_SECONDS: Final = 2.0
_NAT64: Final = ip_network("64:ff9b::/96")
# Cloud metadata services that lie outside the link-local ranges, and a range that older Pythons call global.
_NEVER: Final = tuple(map(ip_network, ("100.100.100.200", "168.63.129.16", "fd00:ec2::/32", "192.0.0.0/24")))


def refusal(address: str, *, allow_private: bool) -> str | None:
    """Why this IP address may not be reached, completing "the URL leads to", or None if it may."""
    target = _unwrapped(ip_address(address))
    if not target.is_loopback and (
        target.is_link_local
        or target.is_multicast
        or target.is_unspecified
        or target.is_reserved
        or any(target in network for network in _NEVER)
    ):
        return "a link-local, metadata or reserved address, which webhooks may never reach"
    public = target.is_global and not (isinstance(target, IPv6Address) and target.is_site_local)
    if public or allow_private:
        return None
    return "a private or loopback address; the operator can allow those with RUNBREAKER_WEBHOOK_ALLOW_PRIVATE=true"


def _unwrapped(target: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """The IPv4 address that an IPv6 one stands for, if it does."""
    if isinstance(target, IPv4Address):
        return target
    if target in _NAT64:
        return IPv4Address(target.packed[-4:])
    return target.ipv4_mapped or target.sixtofour or (target.teredo[1] if target.teredo else target)


async def host_refusal(host: str, *, allow_private: bool) -> str | None:
    """An early word for whoever adds a webhook. A name may resolve otherwise later; `guarded_socket` is the guard."""
    try:
        async with asyncio.timeout(_LOOKUP_SECONDS):
            found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return None
    reasons = (refusal(str(each[4][0]), allow_private=allow_private) for each in found)
    return next(filter(None, reasons), None)


def guarded_socket(found: tuple[Any, ...], *, allow_private: bool) -> socket.socket:
    """Makes every webhook's socket, so the address judged is the very one that is then connected to."""
    family, kind, protocol, _, address = found
    if reason := refusal(address[0], allow_private=allow_private):
        raise PermissionError(errno.EACCES, f"the URL leads to {reason}")
    return socket.socket(family, kind, protocol)
