"""Makes the organization `default` from the owner token, the first time that any console runs."""

import asyncio
import logging
from typing import Final

from runbreaker.console.attempts import SHORT_TOKEN
from runbreaker.console.credentials import new_member
from runbreaker.log.interface import LogUnavailableError
from runbreaker.log.link import Link
from runbreaker.schemas.commands import CreateOrg
from runbreaker.schemas.fields import DEFAULT_ORG

OPERATOR: Final = "operator"

logger = logging.getLogger(__name__)


async def create_default_org(link: Link, owner_token: str) -> None:
    """Returns once the organization exists. Consoles may race: the ledger takes the first and refuses the others."""
    if len(owner_token) < SHORT_TOKEN:
        logger.warning("The owner token is short enough to be guessed. `openssl rand -hex 24` makes a good one.")
    owner = new_member(DEFAULT_ORG, "Owner", "owner", owner_token)
    while DEFAULT_ORG not in link.directory.orgs:
        try:
            done = await link.change(CreateOrg(org_id=DEFAULT_ORG, actor=OPERATOR, name=DEFAULT_ORG, owner=owner))
        except LogUnavailableError:
            logger.warning("Waiting for the ledger, to make the organization `%s`.", DEFAULT_ORG)
            continue
        if done.error:
            await asyncio.sleep(0.2)  # the winner's row is on its way to our directory
