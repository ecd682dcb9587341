"""Judging addresses, as pure functions: nothing here opens a socket."""

import pytest
from aiohttp.test_utils import make_mocked_request

from runbreaker.console.auth import attempts
from runbreaker.console.webhooks.targets import refusal

PUBLIC = ["93.184.215.14", "2606:2800:21f:cb07::1", "::ffff:93.184.215.14", "64:ff9b::5db8:d70e"]
PRIVATE = [
    *["127.0.0.1", "127.9.9.9", "10.0.0.1", "172.16.0.1", "192.168.1.1", "100.64.0.1", "198.18.0.1"],
    *["::1", "fc00::1", "fec0::1", "::ffff:10.0.0.1", "64:ff9b::7f00:1", "2002:a00:1::"],
]
NEVER = [
    *["169.254.169.254", "100.100.100.200", "168.63.129.16", "0.0.0.0", "224.0.0.1", "255.255.255.255"],
    *["::", "fe80::1%1", "ff02::1", "fd00:ec2::254", "::ffff:169.254.169.254", "64:ff9b::a9fe:a9fe", "::7f00:1"],
]


@pytest.mark.parametrize("address", PUBLIC + PRIVATE + NEVER)
def test_where_a_webhook_may_go(address):
    assert (refusal(address, allow_private=False) is None) == (address in PUBLIC)
    assert (refusal(address, allow_private=True) is None) == (address not in NEVER)


@pytest.mark.parametrize(
    ("forwarded", "proxies", "address"),
    [
        ("192.0.2.1", 0, "10.0.0.1"),
        ("192.0.2.66, 192.0.2.1", 1, "192.0.2.1"),
        ("192.0.2.66, 192.0.2.1, 10.0.0.2", 2, "192.0.2.1"),
        ("nonsense", 1, "10.0.0.1"),
        ("2001:db8::7", 1, "2001:db8::/64"),
        ("::ffff:192.0.2.1", 1, "192.0.2.1"),
    ],
)
def test_only_our_proxies_are_believed(forwarded, proxies, address):
    request = make_mocked_request("GET", "/", {"X-Forwarded-For": forwarded}).clone(remote="10.0.0.1")
    assert attempts.client_address(request, proxies) == address


def test_failures_are_counted_by_address_and_forgotten():
    now = 1000.0
    limiter = attempts.Attempts(lambda: now)
    for _ in range(attempts.MAX_FAILURES):
        assert limiter.wait("a") == 0
        limiter.failed("a")
    assert (limiter.wait("a"), limiter.wait("b")) == (60, 0)
    now += 60
    limiter.failed("a")
    assert limiter.wait("a") == 0
