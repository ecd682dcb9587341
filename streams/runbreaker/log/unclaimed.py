"""A ledger that `exec --data` began has the organization `default`, but nobody who can sign in until `up` claims it."""

from typing import Final

from runbreaker.log.directory import Directory
from runbreaker.schemas.directory import MemberEntry
from runbreaker.schemas.fields import DEFAULT_ORG

# No token has this hash.
UNCLAIMED_OWNER: Final = MemberEntry(DEFAULT_ORG, "mem_unclaimed", "Owner", "owner", "0" * 64)


def is_claimed(directory: Directory) -> bool:
    org = directory.orgs.get(DEFAULT_ORG)
    return org is not None and org.members.keys() != {UNCLAIMED_OWNER.id}
