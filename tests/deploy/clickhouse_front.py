"""Stands where the ClickHouse container would: the real engine in chDB, behind the HTTP front of the history's tests.

Run as `python -m tests.deploy.clickhouse_front PORT DIR`, with CLICKHOUSE_USER and CLICKHOUSE_PASSWORD set.
"""

import asyncio
import os
import sys

import chdb

from tests.support.standins.clickhouse_http import http_front


async def serve(port, folder):
    account = (os.environ["CLICKHOUSE_USER"], os.environ["CLICKHOUSE_PASSWORD"])
    with chdb.connect(folder):  # keeps the engine up between queries
        async with http_front(folder, account, port=port):
            await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1]), sys.argv[2]))
