"""A process's own copy of the directory, indexed for the look-ups that calls and pages make."""

from dataclasses import dataclass, field

from runbreaker.schemas.directory import (
    Entry,
    KeyEntry,
    MemberEntry,
    OrgEntry,
    Price,
    PriceEntry,
    WebhookEntry,
    hash_secret,
)


@dataclass(slots=True)
class Org:
    """One organization's rows. Revoked keys and removed members stay, so that receipts can name them."""

    entry: OrgEntry
    keys: dict[str, KeyEntry] = field(default_factory=dict)
    members: dict[str, MemberEntry] = field(default_factory=dict)
    prices: dict[str, Price] = field(default_factory=dict)
    webhooks: dict[str, WebhookEntry] = field(default_factory=dict)


class Directory:
    def __init__(self) -> None:
        self.orgs: dict[str, Org] = {}
        self._keys: dict[str, KeyEntry] = {}
        self._members: dict[str, MemberEntry] = {}
        # An organization's own row comes after its others, so these wait for it.
        self._early: dict[str, list[tuple[str, Entry | None]]] = {}

    def key(self, secret: str) -> KeyEntry | None:
        """The key with this secret, revoked or not."""
        return self._keys.get(hash_secret(secret))

    def member(self, token: str) -> MemberEntry | None:
        """The member with this token, removed or not."""
        return self._members.get(hash_secret(token))

    def apply(self, name: str, entry: Entry | None) -> None:
        """Take in the row named ORG/KIND/ID, or delete it."""
        org_id, kind, row_id = name.split("/", 2)
        if isinstance(entry, OrgEntry):
            self.orgs.setdefault(org_id, Org(entry)).entry = entry
            for early in self._early.pop(org_id, ()):
                self.apply(*early)
            return
        org = self.orgs.get(org_id)
        if org is None:
            self._early.setdefault(org_id, []).append((name, entry))
            return
        match entry:
            case KeyEntry():
                org.keys[row_id] = self._keys[entry.secret_hash] = entry
            case MemberEntry():
                org.members[row_id] = self._members[entry.token_hash] = entry
            case PriceEntry():
                org.prices[row_id] = entry.price
            case WebhookEntry():
                org.webhooks[row_id] = entry
            case None if kind == "price":
                org.prices.pop(row_id, None)
            case None if kind == "webhook":
                org.webhooks.pop(row_id, None)
