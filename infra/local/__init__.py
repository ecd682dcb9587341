"""Kafka and the three roles on this machine, for development and tests."""
