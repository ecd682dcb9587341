"""The edge: reads run headers, asks the ledger, relays the call and settles it."""
