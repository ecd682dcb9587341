"""Plain reads and writes of a topic, for tests that play another party."""

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

from runbreaker.log.kafka.connection import client_options

NEWER_SCHEMA = b"\xc3\x01" + bytes(range(8)) + b"body"


async def write(settings, topic, value, partition=0, key=None):
    """The record's offset."""
    async with AIOKafkaProducer(**client_options(settings), acks="all") as producer:
        return (await producer.send_and_wait(topic, value, key, partition)).offset


async def read_all(settings, topic, partition=0):
    where, records = TopicPartition(topic, partition), []
    options = {"auto_offset_reset": "earliest", "isolation_level": "read_committed", "fetch_max_wait_ms": 10}
    async with AIOKafkaConsumer(**client_options(settings), **options) as consumer:
        end = (await consumer.end_offsets([where]))[where]
        consumer.assign([where])
        while await consumer.position(where) < end:
            records += (await consumer.getmany(timeout_ms=50)).get(where, [])
    return records
