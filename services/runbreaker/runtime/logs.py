"""Log lines on standard error, as text or as one JSON object each."""

import json
import logging
import time
from typing import Final

from runbreaker.runtime.settings import LogSettings
from runbreaker.schemas.trips import format_time

# At `info` these narrate every rebalance; at `debug` they would log requests' paths and records' contents.
_LIBRARIES: Final = (
    "aiohttp",
    "aiokafka",
    "asyncio",
    "azure",
    "botocore",
    "clickhouse_connect",
    "faust",
    "google",
    "httpx",
    "mode",
    "msal",
    "urllib3",
)
_ESCAPES: Final = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160))}


class _Text(logging.Formatter):
    converter = staticmethod(time.gmtime)

    def formatMessage(self, record: logging.LogRecord) -> str:
        """Control characters are escaped, so that no caller's text can pose as a line of its own."""
        return super().formatMessage(record).translate(_ESCAPES)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": format_time(int(record.created * 1000)),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def set_up_logging(settings: LogSettings) -> None:
    handler = logging.StreamHandler()
    text = _Text("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    handler.setFormatter(_Json() if settings.log_format == "json" else text)
    logging.basicConfig(level=settings.log_level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in _LIBRARIES:
        logging.getLogger(name).setLevel(max(logging.WARNING, logging.root.level))
