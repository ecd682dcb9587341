import asyncio
import logging

import pytest
import uvloop

from tests.support.gateway import Gateway


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}  # as in production; its transports differ from asyncio's


@pytest.fixture
async def gateway(request, tmp_path, provider, caplog):
    gateway = Gateway(tmp_path, provider)
    await gateway.open(**getattr(request, "param", {}))
    await gateway.start()
    yield gateway
    provider.release(gateway.tag)
    await gateway.close()
    errors = [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
    # The collector may find aiohttp's handler for an earlier test's unread request, whose loop has closed.
    assert [error for error in errors if "coro=<RequestHandler.start()" not in error] == []
    assert gateway.secret not in caplog.text


@pytest.fixture
async def wire():
    """Serves a provider that is a function of a socket, for faults below HTTP. Gives its base URL."""
    servers = []

    async def serve(answer, tls=None):
        async def on_connection(reader, writer):
            try:
                head = await reader.readuntil(b"\r\n\r\n")
                await answer(head, reader, writer)
            except ConnectionError:
                pass
            finally:
                writer.close()

        servers.append(await asyncio.start_server(on_connection, "127.0.0.1", 0, ssl=tls))
        return f"http{'s' if tls else ''}://127.0.0.1:{servers[-1].sockets[0].getsockname()[1]}/v1"

    yield serve
    for server in servers:
        server.close()
