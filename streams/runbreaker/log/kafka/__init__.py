"""The log on Kafka: its topics, a sender's connection, and the feed of events."""
