"""The Faust worker that runs the ledger on Kafka."""
