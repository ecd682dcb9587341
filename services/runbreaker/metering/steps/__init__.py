"""An agent's steps, as fingerprints from which the ledger finds loops."""
