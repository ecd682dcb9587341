"""The names of the ledger's rows, and of the scopes at which calls wait. Both are stored, so neither may change."""

from runbreaker.schemas.directory import tag_row_id


def named(org_id: str, row_id: str) -> str:
    """A row's name in a table that all of a partition's organizations share."""
    return f"{org_id}/{row_id}"


def run_scope(org_id: str, run_id: str) -> str:
    return f"run/{org_id}/{run_id}"


def cap_scope(org_id: str, key_id: str = "") -> str:
    """A key's scope, or with no key the organization's."""
    return f"cap/{org_id}/{key_id}"


def tag_scope(org_id: str, name: str, value: str) -> str:
    return f"tag/{org_id}/{tag_row_id(name, value)}"
