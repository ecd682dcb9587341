"""A process's limit on open files. Some are kept back from callers' sockets, for the log and the history."""

import resource
from contextlib import suppress
from typing import Final

_RESERVED: Final = 64
_UNLIMITED: Final = 10_240  # macOS reports no hard limit, and refuses more than this


def claim_open_files() -> int:
    """Raise the soft limit, which is often 1,024 or 256, to the hard one. Returns how many are left for callers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (max(soft, _UNLIMITED) if hard == resource.RLIM_INFINITY else hard, hard)
        )
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(limit - _RESERVED, limit // 4)
