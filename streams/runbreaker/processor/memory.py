"""Hands freed memory back. Left alone, glibc keeps for each of RocksDB's threads what its largest compaction needed."""

import asyncio
import ctypes
import platform
from typing import Final

_M_MMAP_THRESHOLD: Final = -3
_TRIM_SECONDS: Final = 10


async def keep_trimmed() -> None:
    """Until cancelled."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 128 << 10)  # once set, it no longer rises with the largest block freed
    while True:
        await asyncio.sleep(_TRIM_SECONDS)
        await asyncio.to_thread(libc.malloc_trim, 0)
