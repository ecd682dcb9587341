"""Finds out which topic settings a hosted Kafka allows. Such services fix some, and narrow the range of others."""

import logging
from collections.abc import Iterable
from typing import Final

from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import InvalidConfigurationError, InvalidRequestError, PolicyViolationError

Config = dict[str, str]
Substitutes = dict[str, str | None]
"""By setting, the value to give in place of the usual one. None leaves it to the service."""

_REFUSALS: Final = {each.errno for each in (PolicyViolationError, InvalidConfigurationError, InvalidRequestError)}
# The settings that runbreaker can do without, or with less of. A service that refuses any other is refused in turn.
_NEXT_BEST: Final = {
    "max.message.bytes": (str(8 << 20),),
    "segment.bytes": (str(50 << 20), None),
    "segment.ms": (str(4 * 3_600_000), None),
    "min.cleanable.dirty.ratio": (None,),
    "delete.retention.ms": (None,),
    "min.insync.replicas": (None,),
    "flush.messages": (None,),
    "unclean.leader.election.enable": (None,),
}

logger = logging.getLogger(__name__)


async def find_substitutes(
    admin: AIOKafkaAdminClient, name: str, copies: int, configs: Iterable[Config]
) -> Substitutes:
    """Kafka only validates these requests for the topic `name`, and creates nothing."""

    async def allowed(config: Config) -> bool:
        answer = await admin.create_topics([NewTopic(name, 1, copies, topic_configs=config)], validate_only=True)
        return answer.topic_errors[0][1] not in _REFUSALS

    usual = {setting: value for config in configs for setting, value in config.items() if setting in _NEXT_BEST}
    substitutes: Substitutes = {}
    if await allowed(usual) or not await allowed({}):
        return substitutes
    for setting, first in usual.items():
        for value in (first, *_NEXT_BEST[setting]):
            if value is None or await allowed({setting: value}):
                if value != first:
                    substitutes[setting] = value
                    logger.warning("This Kafka refuses %s=%s. Using %s.", setting, first, value or "its own value")
                break
    return substitutes


def substituted(config: Config, substitutes: Substitutes) -> Config:
    return {name: value for name, usual in config.items() if (value := substitutes.get(name, usual)) is not None}
