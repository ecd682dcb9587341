"""The messages that runbreaker's parts exchange, their Avro encoding, and money."""
