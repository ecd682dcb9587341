"""An edge, the embedded ledger and the stand-in provider in this process, for figures that are not about CPU."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from tests.support.gateway import Gateway
from tests.support.standins.provider import StandIn


@asynccontextmanager
async def running_gateway() -> AsyncIterator[Gateway]:
    provider = StandIn().start()
    with tempfile.TemporaryDirectory(prefix="runbreaker-bench-") as folder:
        gateway = Gateway(Path(folder), provider)
        await gateway.open()
        await gateway.start()
        try:
            yield gateway
        finally:
            await gateway.close()
            provider.stop()
