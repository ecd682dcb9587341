"""Prints each trip, expiry, stop and warning from Kafka as a line of JSON.

It imports nothing of runbreaker: the .avsc files are all that a subscriber needs, in any language.

    pip install 'aiokafka[lz4,snappy,zstd]' fastavro
    KAFKA_SUBSCRIBER_PASSWORD=... python examples/kafka_subscriber.py 127.0.0.1:9092

Compose's .env has that password. Leave it out for a Kafka that asks for none.
"""

import argparse
import asyncio
import json
import os
import sys
from contextlib import suppress
from io import BytesIO
from pathlib import Path

from aiokafka import AIOKafkaConsumer
from aiokafka.errors import KafkaConnectionError
from fastavro import parse_schema, schemaless_reader
from fastavro.schema import fingerprint, to_parsing_canonical_form

SCHEMAS = Path(__file__).resolve().parents[1] / "schemas" / "runbreaker" / "schemas"


def load_schemas(folder):
    """By the ten bytes that begin a record in Avro's single-object encoding: a marker, then a fingerprint."""
    schemas = {}
    for path in folder.glob("trip.v*.avsc"):
        schema = json.loads(path.read_bytes())
        header = b"\xc3\x01" + bytes.fromhex(fingerprint(to_parsing_canonical_form(schema), "CRC-64-AVRO"))
        schemas[header] = parse_schema(schema)
    if not schemas:
        sys.exit(f"{folder} holds no trip.v*.avsc. Name the folder that does with --schemas.")
    return schemas


async def subscribe(servers, topic, group, schemas):
    newest = {}
    options = {"bootstrap_servers": servers, "group_id": group, "auto_offset_reset": "earliest"}
    if password := os.environ.get("KAFKA_SUBSCRIBER_PASSWORD"):
        options.update(
            security_protocol="SASL_PLAINTEXT", sasl_plain_username="subscriber", sasl_plain_password=password
        )
    consumer = AIOKafkaConsumer(topic, **options)
    try:
        await consumer.start()
        async for record in consumer:
            trip = schemaless_reader(BytesIO(record.value[10:]), schemas[record.value[:10]])
            # Delivery is at least once, and first deliveries are in order within an organization. So a repeat is
            # whatever is not newer than the newest seen. Store `newest` with your side effects to survive a restart.
            if trip["seq"] <= newest.get(trip["org_id"], 0):
                continue
            newest[trip["org_id"]] = trip["seq"]
            headers = {name: value.decode() for name, value in record.headers}
            print(json.dumps({"id": headers["ce_id"], "time": headers["ce_time"], **trip}), flush=True)
    except KafkaConnectionError:
        sys.exit(f"No Kafka answers at {servers}, or it wants another KAFKA_SUBSCRIBER_PASSWORD.")
    finally:
        await consumer.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Print runbreaker's trips from Kafka as JSON lines.")
    parser.add_argument("servers", help="Kafka's bootstrap servers, as HOST:PORT")
    parser.add_argument("--topic", default="runbreaker.trips")
    parser.add_argument("--group", help="a consumer group, to go on where the last run stopped")
    parser.add_argument("--schemas", type=Path, default=SCHEMAS, help="the folder of .avsc files")
    arguments = parser.parse_args()
    with suppress(KeyboardInterrupt):
        asyncio.run(subscribe(arguments.servers, arguments.topic, arguments.group, load_schemas(arguments.schemas)))
