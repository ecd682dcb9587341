"""A stand-in for the internet behind a company's proxy, on loopback. It resolves no name and connects to no other host.

Whatever host a client asks for, it shows a certificate for that name from the company's own authority, and joins the
connection to the stand-in provider. The provider's record of a request's Host header then tells where it was sent.
"""

import asyncio
import base64
import ssl
import threading
from contextlib import closing, suppress
from functools import cache
from urllib.parse import urlsplit

import trustme

LOGIN = "staff:p%40ss"


class Outside:
    def __init__(self, provider, folder):
        self.asked = []  # each host and port
        self.authority = trustme.CA()
        self.roots = folder / "company.pem"
        self.authority.cert_pem.write_to_path(self.roots)
        self.certificate_of = cache(self.authority.issue_cert)
        self._provider_port = urlsplit(provider.url).port
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="outside", daemon=True)

    def __enter__(self):
        self._thread.start()
        listening = asyncio.start_server(self._serve, "127.0.0.1", 0)
        self._server = asyncio.run_coroutine_threadsafe(listening, self._loop).result()
        self.address = f"{LOGIN}@127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def variables(self):
        """What a person in that company has set."""
        proxies = dict.fromkeys(("HTTPS_PROXY", "HTTP_PROXY"), f"http://{self.address}")
        return proxies | {"SSL_CERT_FILE": str(self.roots)}

    async def _close(self):
        self._server.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _serve(self, reader, writer):
        with closing(writer), suppress(OSError, EOFError, asyncio.CancelledError):
            first = await reader.readexactly(1)
            head = b"" if first == b"\5" else first + await reader.readuntil(b"\r\n\r\n")
            if head and base64.b64encode(b"staff:p@ss") not in head:
                writer.write(b"HTTP/1.1 407 Who are you\r\nContent-Length: 0\r\n\r\n")
                return
            if head.startswith(b"CONNECT "):
                writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
                await self._as_host(head.split()[1].decode(), writer)
                head = b""
            elif not head:
                await self._as_host(await _socks(reader, writer), writer)
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._provider_port)
            far_writer.write(head)
            await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))

    async def _as_host(self, target, writer):
        self.asked.append(target)
        host, _, port = target.rpartition(":")
        if port != "80":
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.certificate_of(host).configure_cert(context)
            await writer.start_tls(context)


async def _socks(reader, writer):
    async def counted():
        return await reader.readexactly((await reader.readexactly(1))[0])

    assert 2 in await counted()
    writer.write(b"\5\2")
    await reader.readexactly(1)
    assert (await counted(), await counted()) == (b"staff", b"p@ss")
    writer.write(b"\1\0")
    assert await reader.readexactly(4) == b"\5\1\0\3"
    target = f"{(await counted()).decode()}:{int.from_bytes(await reader.readexactly(2))}"
    writer.write(b"\5\0\0\1" + bytes(6))
    return target


async def _copy(reader, writer):
    with closing(writer), suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
