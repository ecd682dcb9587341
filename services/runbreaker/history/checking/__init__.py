"""Checks the history against its own hashes and against the ledger."""
