"""The options of every Kafka client (servers, TLS and SASL), and a check that tells why a connection fails."""

import asyncio
import logging
import ssl
import time
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any, Final, TypeVar

from aiokafka.conn import collect_hosts, create_conn
from aiokafka.errors import KafkaError, SaslAuthenticationFailed, UnsupportedSaslMechanismError
from aiokafka.protocol.metadata import MetadataRequest

from runbreaker.log.kafka.oauth import NoTokenError, Tokens
from runbreaker.log.kafka.settings import KafkaSettings
from runbreaker.schemas.errors import SetupError

T = TypeVar("T")

# Above the largest record that the bounds on commands allow (about 6 MB), and the largest Report (about 12 MB).
MAX_RECORD_BYTES: Final = 16 << 20
REQUEST_SECONDS: Final = 10
# Load balancers and NATs drop an idle connection without a word, Azure's after 240 s. We close ours well before.
_IDLE_SECONDS: Final = 20
_CLOSE_SECONDS: Final = 3
_REPEAT_SECONDS: Final = 30
_ROUTINE: Final = "because it is rebalancing"  # aiokafka logs this normal event as a failure
_CHATTY: Final = ("", ".conn", ".cluster", ".consumer.fetcher", ".consumer.group_coordinator", ".producer.sender")


def client_options(settings: KafkaSettings) -> dict[str, Any]:
    """Keyword arguments for any aiokafka client."""
    if settings.kafka is None:
        raise SetupError("This command needs Kafka. Set RUNBREAKER_KAFKA or --kafka to its HOST:PORT.")
    _calm_aiokafka()
    return {
        "bootstrap_servers": settings.kafka,
        "client_id": "runbreaker",
        "request_timeout_ms": REQUEST_SECONDS * 1000,
        "connections_max_idle_ms": _IDLE_SECONDS * 1000,
        **_security(settings),
    }


async def close(stopping: Awaitable[object]) -> None:
    """Wait a little for a client to stop. With Kafka away it would go on trying to flush or to leave its group."""
    task = asyncio.ensure_future(stopping)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    await asyncio.wait([task], timeout=_CLOSE_SECONDS)


async def patiently(request: Callable[[], Awaitable[T]]) -> T:
    """Repeat a request after errors that pass: Kafka lists a dead broker for a while, and a new one knows no groups."""
    deadline = time.monotonic() + 3 * REQUEST_SECONDS
    while True:
        try:
            return await request()
        except KafkaError as error:
            if not error.retriable or time.monotonic() > deadline:
                raise
            await asyncio.sleep(0.05)


async def require_connection(settings: KafkaSettings) -> None:
    """Raise SetupError, with the cause, unless a server answers. aiokafka's own error gives none."""
    servers = collect_hosts(client_options(settings)["bootstrap_servers"], randomize=False)
    attempts = [asyncio.ensure_future(_obstacle(host, port, settings)) for host, port, _ in servers]
    try:
        for attempt in asyncio.as_completed(attempts):
            if await attempt is None:
                return
    finally:
        for each in attempts:
            each.cancel()
    raise SetupError(f"Cannot connect to Kafka. {' '.join(str(each.result()) for each in attempts)}")


async def _obstacle(host: str, port: int, settings: KafkaSettings) -> str | None:
    try:
        async with asyncio.timeout(REQUEST_SECONDS):
            connection = await create_conn(host, port, **_security(settings))
            try:
                while not (await connection.send(MetadataRequest([]))).brokers:  # it is still starting
                    await asyncio.sleep(0.2)
            finally:
                connection.close()
    except ssl.SSLCertVerificationError as error:
        why = f"its certificate is not trusted ({error.verify_message}). Check RUNBREAKER_KAFKA_CA_FILE"
    except (SaslAuthenticationFailed, UnsupportedSaslMechanismError) as error:
        why = f"SASL sign-in failed ({error}). Check RUNBREAKER_KAFKA_SASL_MECHANISM, _USERNAME and _PASSWORD"
    except NoTokenError as error:
        why = error.args[0]
    except TimeoutError:
        why = f"no answer in {REQUEST_SECONDS} seconds. Check the address, and whether it expects TLS"
    except (KafkaError, ssl.SSLError, ConnectionResetError):
        why = "it hung up. Check whether this listener expects TLS, a client certificate or SASL"
        if settings.kafka_sasl_mechanism == "OAUTHBEARER":  # aiokafka does not report a refused token
            why += ", and that it trusts this OAuth token"
    except OSError as error:
        why = f"{error.strerror or error}. Check that Kafka is running, and RUNBREAKER_KAFKA"
    else:
        return None
    return f"{host}:{port}: {why}."


@cache
def _security(settings: KafkaSettings) -> dict[str, Any]:
    protocol = ("SASL_" if settings.kafka_sasl_mechanism else "") + ("SSL" if settings.kafka_tls else "PLAINTEXT")
    sasl: dict[str, Any] = {}
    if settings.kafka_sasl_mechanism == "OAUTHBEARER":
        sasl = {"sasl_mechanism": "OAUTHBEARER", "sasl_oauth_token_provider": Tokens(settings)}
    elif settings.kafka_password is not None:
        sasl = {
            "sasl_mechanism": settings.kafka_sasl_mechanism,
            "sasl_plain_username": settings.kafka_username,
            "sasl_plain_password": settings.kafka_password.get_secret_value(),
        }
    return {"security_protocol": protocol, "ssl_context": _tls(settings) if settings.kafka_tls else None, **sasl}


def _tls(settings: KafkaSettings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.kafka_ca_file)
    except OSError as error:
        raise SetupError(f"RUNBREAKER_KAFKA_CA_FILE is not a readable PEM certificate: {error}") from None
    if settings.kafka_cert_file is not None:
        try:
            # An empty password makes an encrypted key an error, where OpenSSL would prompt for one.
            context.load_cert_chain(settings.kafka_cert_file, settings.kafka_key_file, password="")
        except OSError as error:
            raise SetupError(
                f"RUNBREAKER_KAFKA_CERT_FILE and _KEY_FILE are not a PEM certificate and its unencrypted key: {error}"
            ) from None
    return context


class _Throttle(logging.Filter):
    """Lets each line of code speak once in a while. With Kafka away, every client complains ten times a second."""

    def __init__(self) -> None:
        super().__init__()
        self._quiet_until: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        now, line = time.monotonic(), (record.pathname, record.lineno)
        if now < self._quiet_until.get(line, 0) or str(record.msg).endswith(_ROUTINE):
            return False
        self._quiet_until[line] = now + _REPEAT_SECONDS
        return True


@cache
def _calm_aiokafka() -> None:
    logging.getLogger("aiokafka").setLevel(logging.WARNING)  # at DEBUG it would log the SASL exchange
    throttle = _Throttle()
    for suffix in _CHATTY:
        logging.getLogger(f"aiokafka{suffix}").addFilter(throttle)
