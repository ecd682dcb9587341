"""Writes the ledger's events to the history, and removes them when the retention ends."""
