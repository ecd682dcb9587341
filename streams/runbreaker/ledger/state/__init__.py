"""What the ledger remembers, and how that is stored."""
