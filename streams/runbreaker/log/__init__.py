"""The log between the ledger and everything else: one interface, on Kafka or embedded."""
