"""One process's way to Kafka, which can be slowed or cut, or can drop idle connections."""

import asyncio
import threading
import time
from contextlib import suppress
from functools import partial


class Network:
    """Relays each port in `targets` to its value. While `cut`, nothing arrives and no connection is closed."""

    def __init__(self, targets):
        self.delay, self.cut = 0.0, False
        self._targets = targets
        self._used, self._dropped = {}, set()  # by connection, when it last carried anything
        self._listening = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()))

    def __enter__(self):
        self._thread.start()
        assert self._listening.wait(60)
        return self

    def __exit__(self, *_):
        self._stop()
        self._thread.join()

    def drop_idle(self, seconds):
        """As a NAT does: they never carry anything again, and neither end is told. Returns how many."""
        idle = {each for each, used in self._used.copy().items() if time.monotonic() - used > seconds}
        self._dropped |= idle
        return len(idle)

    async def _serve(self):
        stopping = asyncio.Event()
        self._stop = partial(asyncio.get_running_loop().call_soon_threadsafe, stopping.set)
        servers = [
            await asyncio.start_server(partial(self._relay, target), "127.0.0.1", port)
            for port, target in self._targets.items()
        ]
        self._listening.set()
        await stopping.wait()
        for server in servers:
            server.close()

    async def _relay(self, target, from_client, to_client):
        with suppress(OSError, asyncio.CancelledError):
            from_broker, to_broker = await asyncio.open_connection("127.0.0.1", target)
            ways = (from_client, to_broker), (from_broker, to_client)
            await asyncio.gather(*(self._carry(to_client, *way) for way in ways))
        self._used.pop(to_client, None)
        self._dropped.discard(to_client)
        to_client.close()

    async def _carry(self, connection, reader, writer):
        try:
            with suppress(OSError):
                while data := await reader.read(1 << 20):
                    if connection in self._dropped:
                        continue
                    self._used[connection] = time.monotonic()
                    due = time.monotonic() + self.delay
                    while self.cut or time.monotonic() < due:
                        await asyncio.sleep(0.01)
                    writer.write(data)
        finally:
            writer.close()
