"""`runbreaker ledger`."""

import click

from runbreaker.log.kafka.settings import KafkaSettings
from runbreaker.processor.settings import LedgerSettings
from runbreaker.runtime.logs import set_up_logging
from runbreaker.runtime.settings import DataSettings, LogSettings, ServerSettings, with_settings


@click.command("ledger")
@with_settings(
    place=DataSettings, server=ServerSettings, kafka=KafkaSettings, settings=LedgerSettings, logs=LogSettings
)
def command(
    place: DataSettings, server: ServerSettings, kafka: KafkaSettings, settings: LedgerSettings, logs: LogSettings
) -> None:
    """Decide admissions, keep every run's spend, and publish receipts and trips.

    Workers share the partitions and take over from each other. Each needs a --data of its own, which is only a cache
    of Kafka. A worker exits whenever it is in doubt, so run it under something that restarts it.

    \b
    Example:
      runbreaker ledger --kafka localhost:9092 --data /var/lib/runbreaker
    """
    from runbreaker.processor.worker import run

    set_up_logging(logs)
    run(kafka, settings, server.host, place.data)
