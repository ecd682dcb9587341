"""The ledger: a deterministic state machine over the command log. It has no clock, no randomness and no I/O."""
