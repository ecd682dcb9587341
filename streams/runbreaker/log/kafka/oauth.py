"""Tokens for SASL OAUTHBEARER: from an OAuth server, from a file that something else renews, or signed for AWS MSK."""

import asyncio
import base64
import time
from typing import Final

import aiohttp
import msgspec
from aiokafka.abc import AbstractTokenProvider
from aiokafka.errors import KafkaConnectionError

from runbreaker.log.kafka.settings import KafkaSettings

_FETCH_SECONDS: Final = 5
_MSK_SECONDS: Final = 900
_MSK_PACE_SECONDS: Final = 0.25  # its smallest brokers refuse more than 4 new IAM connections a second


class NoTokenError(KafkaConnectionError):  # type: ignore[misc]
    """aiokafka retries after a connection error, which is right here: the token's source may come back."""


class _Grant(msgspec.Struct):
    access_token: str
    expires_in: float = 60


class Tokens(AbstractTokenProvider):  # type: ignore[misc]
    """Asked at each new connection. A broker closes one whose token has expired, and the client then makes another."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._token, self._renew_at = "", 0.0
        self._next_turn = 0.0

    def extensions(self) -> dict[str, str]:
        return dict(pair.split("=", 1) for pair in (self._settings.kafka_oauth_extensions or "").split(",") if pair)

    async def token(self) -> str:
        if self._settings.kafka_aws_region is not None:
            turn = max(self._next_turn, now := time.monotonic())
            self._next_turn = turn + _MSK_PACE_SECONDS
            await asyncio.sleep(turn - now)
        if time.monotonic() >= self._renew_at:
            grant = await self._obtain()
            self._token, self._renew_at = grant.access_token, time.monotonic() + grant.expires_in / 2
        return self._token

    async def _obtain(self) -> _Grant:
        settings = self._settings
        if settings.kafka_aws_region is not None:
            return await asyncio.to_thread(_signed_for_msk, settings.kafka_aws_region)
        if settings.kafka_oauth_token_file is None:
            return await self._ask_the_server()
        try:
            return _Grant(settings.kafka_oauth_token_file.read_text(encoding="utf-8-sig").strip(), 0)
        except (OSError, UnicodeError) as error:
            raise NoTokenError(f"RUNBREAKER_KAFKA_OAUTH_TOKEN_FILE cannot be read: {type(error).__name__}") from None

    async def _ask_the_server(self) -> _Grant:
        settings = self._settings
        assert settings.kafka_username and settings.kafka_password
        client = aiohttp.encode_basic_auth(settings.kafka_username, settings.kafka_password.get_secret_value())
        form = {"grant_type": "client_credentials"}
        form |= {"scope": settings.kafka_oauth_scope} if settings.kafka_oauth_scope else {}
        try:
            async with (
                asyncio.timeout(_FETCH_SECONDS),
                aiohttp.ClientSession(trust_env=True, headers={"Authorization": client}) as http,
                http.post(str(settings.kafka_oauth_url), data=form, allow_redirects=False) as response,
            ):
                if response.status != 200:
                    raise NoTokenError(f"RUNBREAKER_KAFKA_OAUTH_URL answered {response.status}")
                return msgspec.json.decode(await response.read(), type=_Grant, strict=False)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            raise NoTokenError(f"RUNBREAKER_KAFKA_OAUTH_URL gave no token: {type(error).__name__}") from None


def _signed_for_msk(region: str) -> _Grant:
    """MSK's token is a presigned URL, which the broker shows to IAM."""
    from botocore.auth import SigV4QueryAuth
    from botocore.awsrequest import AWSRequest
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    request = AWSRequest("GET", f"https://kafka.{region}.amazonaws.com/", params={"Action": "kafka-cluster:Connect"})
    try:
        credentials = Session().get_credentials()
        frozen = credentials and credentials.get_frozen_credentials()
        SigV4QueryAuth(frozen, "kafka-cluster", region, _MSK_SECONDS).add_auth(request)
    except (BotoCoreError, ClientError) as error:
        raise NoTokenError(f"AWS gave no credentials: {error}") from None
    url = f"{request.url}&User-Agent=runbreaker"
    return _Grant(base64.urlsafe_b64encode(url.encode()).decode().rstrip("="), _MSK_SECONDS // 5)
