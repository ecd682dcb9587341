"""Signs calls with a cloud's own library, in a thread: it reads files and fetches tokens, and is slow to import."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from runbreaker.metering.providers.provider import Cloud, SignRequest

logger = logging.getLogger(__name__)


class NotSignedError(Exception):
    """The cloud gave no credentials, so nothing was sent."""


class Signer:
    """One thread for each upstream, so that a token is fetched once, and a slow cloud holds up no other."""

    def __init__(self, title: str, cloud: Cloud, region: str) -> None:
        self._title = title
        self._cloud = cloud
        self._region = region
        self._sign: SignRequest | None = None
        self._failing = False
        self._thread = ThreadPoolExecutor(1, "signer")

    def start(self) -> None:
        """Sign in ahead of the first call. A failure is logged, and each call tries again."""
        self._thread.submit(self._headers, "GET", "https://localhost/", b"")

    def stop(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def headers(self, method: str, url: str, body: bytes, seconds: float) -> dict[str, str]:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await asyncio.wrap_future(self._thread.submit(self._headers, method, url, body))
        logger.warning("%s got no credentials from its cloud within %g seconds", self._title, seconds)
        raise NotSignedError

    def _headers(self, method: str, url: str, body: bytes) -> dict[str, str]:
        try:
            self._sign = self._sign or self._cloud.make_signer(self._region)
            headers = self._sign(method, url, body)
        except Exception as error:  # each library has errors of its own, and passes on its HTTP client's
            if not self._failing:
                logger.warning("%s has no api_key, and its cloud gave no credentials: %s", self._title, error)
            self._failing = True
            raise NotSignedError from None
        self._failing = False
        return headers
