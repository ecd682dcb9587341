"""Waits for a condition that is itself awaited."""

import asyncio


async def eventually_async(condition, seconds=120):
    """The condition's first true result."""
    async with asyncio.timeout(seconds):
        while not (result := await condition()):
            await asyncio.sleep(0.05)
    return result
