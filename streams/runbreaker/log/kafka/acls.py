"""Gives a subscriber's Kafka user the right to read the trips, and no other."""

from typing import Final

from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import for_code
from aiokafka.protocol.admin import CreateAclsRequest

from runbreaker.log.kafka.layout import Topics
from runbreaker.schemas.errors import SetupError

# The codes of Kafka's protocol. aiokafka has the request, but neither names for them nor a method that sends it.
_TOPIC, _GROUP = 2, 3
_LITERAL, _PREFIXED = 3, 4
_DENY, _ALLOW = 2, 3
_READ: Final = 3


async def allow_subscriber(admin: AIOKafkaAdminClient, prefix: str, user: str) -> None:
    """It may use any consumer group but ours, where it could take a partition or move the history's position."""
    for kind, name, pattern, permission in (
        (_GROUP, f"{prefix}.", _PREFIXED, _DENY),
        (_GROUP, "*", _LITERAL, _ALLOW),
        (_TOPIC, Topics(prefix).trips, _LITERAL, _ALLOW),
    ):
        request = CreateAclsRequest(kind, name, pattern, f"User:{user}", "*", _READ, permission)
        [(code, message)] = (await admin._send_request(request)).creation_responses
        if code:
            raise SetupError(f"Kafka refused to let {user} read the trips: {message or for_code(code).__name__}")
