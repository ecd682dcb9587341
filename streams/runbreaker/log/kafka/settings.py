"""How to reach Kafka, and how `migrate` lays out the topics."""

import re
from typing import Final, Literal, Self

from pydantic import AnyHttpUrl, BaseModel, Field, FilePath, SecretStr, field_validator, model_validator

from runbreaker.log.retention import RetentionSettings

DEFAULT_PARTITIONS: Final = 4
_SERVER: Final = re.compile(r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\]):(\d{1,5})")


class KafkaSettings(BaseModel, frozen=True):
    kafka: str | None = Field(None, description="Kafka's bootstrap servers, as HOST:PORT separated by commas.")
    topic_prefix: str = Field(
        "runbreaker",
        pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$",
        description="Begins the name of every topic, consumer group and transactional id.",
    )
    kafka_tls: bool = Field(False, description="Connect to Kafka over TLS.")
    kafka_ca_file: FilePath | None = Field(
        None, description="PEM file of the authorities that sign the brokers' certificates. Default: the system's."
    )
    kafka_cert_file: FilePath | None = Field(None, description="PEM client certificate, for mutual TLS.")
    kafka_key_file: FilePath | None = Field(
        None, description="PEM private key of the client certificate, unless that file holds it too."
    )
    kafka_sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] | None = Field(
        None, description="Sign in to Kafka with this SASL mechanism."
    )
    kafka_username: str | None = Field(None, description="The SASL user name, or the OAuth client's id.")
    kafka_password: SecretStr | None = Field(None, description="The SASL password, or the OAuth client's secret.")
    kafka_oauth_url: AnyHttpUrl | None = Field(
        None, description="For OAUTHBEARER: the token endpoint, which takes that client's id and secret."
    )
    kafka_oauth_scope: str | None = Field(None, description="The scope to ask that endpoint for.")
    kafka_oauth_token_file: FilePath | None = Field(
        None, description="For OAUTHBEARER: a file that holds the token, read at each new connection."
    )
    kafka_oauth_extensions: str | None = Field(
        None,
        pattern=r"^[A-Za-z]+=[!-+\--~]+(,[A-Za-z]+=[!-+\--~]+)*$",
        description="SASL extensions to send with the token, as NAME=VALUE separated by commas.",
    )
    kafka_aws_region: str | None = Field(
        None, pattern=r"^[a-z0-9-]+$", description="For OAUTHBEARER: sign in to Amazon MSK in this region, by IAM."
    )

    @field_validator("kafka")
    @classmethod
    def _list_of_servers(cls, value: str | None) -> str | None:
        if value is None:
            return None
        servers = [server.strip() for server in value.split(",")]
        for server in servers:
            found = _SERVER.fullmatch(server)
            if found is None or not 0 < int(found[1]) < 65536:
                raise ValueError("takes HOST:PORT with no scheme, or several separated by commas")
        return ",".join(servers)

    @model_validator(mode="after")
    def _whole(self) -> Self:
        """Half a security setting would otherwise connect in the clear without a word."""
        if not self.kafka_tls and (self.kafka_ca_file or self.kafka_cert_file):
            raise ValueError("RUNBREAKER_KAFKA_CA_FILE and RUNBREAKER_KAFKA_CERT_FILE need RUNBREAKER_KAFKA_TLS=true")
        if self.kafka_key_file and not self.kafka_cert_file:
            raise ValueError("RUNBREAKER_KAFKA_KEY_FILE needs RUNBREAKER_KAFKA_CERT_FILE")
        sasl = (self.kafka_sasl_mechanism, self.kafka_username, self.kafka_password)
        sources = sum(map(bool, (self.kafka_oauth_url, self.kafka_oauth_token_file, self.kafka_aws_region)))
        if sources != (self.kafka_sasl_mechanism == "OAUTHBEARER"):
            raise ValueError(
                "RUNBREAKER_KAFKA_SASL_MECHANISM=OAUTHBEARER goes with exactly one of RUNBREAKER_KAFKA_OAUTH_URL, "
                "RUNBREAKER_KAFKA_OAUTH_TOKEN_FILE and RUNBREAKER_KAFKA_AWS_REGION"
            )
        if any(sasl) and not all(sasl) and not (self.kafka_oauth_token_file or self.kafka_aws_region):
            raise ValueError(
                "SASL needs all of RUNBREAKER_KAFKA_SASL_MECHANISM, RUNBREAKER_KAFKA_USERNAME "
                "and RUNBREAKER_KAFKA_PASSWORD"
            )
        return self


class TopicSettings(RetentionSettings):
    partitions: int | None = Field(
        None,
        ge=1,
        le=256,
        description=f"Partitions of the ledger, fixed for good at the first migrate. Default: {DEFAULT_PARTITIONS}.",
    )
    replication_factor: int | None = Field(
        None, ge=1, le=9, description="Copies of each new topic. Default: 3, or as many as there are brokers."
    )
    min_insync_replicas: int | None = Field(
        None, ge=1, le=9, description="Copies that must have a record before it counts. Default: all but one."
    )
    commands_retention_days: int = Field(
        7, ge=1, le=36_500, description="Days that commands are kept, or longer until they are checkpointed."
    )
    events_retention_days: int | None = Field(
        None,
        ge=1,
        le=36_500,
        description="Days that events are kept, and so how far back `rebuild` reaches. Default: --retention-days.",
    )
    trips_retention_days: int = Field(30, ge=1, le=36_500, description="Days that trips are kept for subscribers.")
    kafka_subscriber: str | None = Field(
        None, min_length=1, description="A Kafka user to allow, by ACLs, to read the trips and nothing else."
    )
