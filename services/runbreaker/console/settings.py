"""The console's settings, and those of the commands that talk to its API."""

import re
from typing import Annotated, Final, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, model_validator

from runbreaker.log.retention import RetentionSettings
from runbreaker.schemas.fields import DEFAULT_ORG, Role

DISCOVERY: Final = "/.well-known/openid-configuration"


def _header_safe(secret: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]{1,512}", secret.get_secret_value()):
        raise ValueError("must be 1 to 512 visible ASCII characters, with no spaces")
    return secret


def _base_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.query or parts.fragment:
        raise ValueError("must be an http or https URL, such as https://runbreaker.example.com")
    return url.rstrip("/")


def _issuer(url: str) -> str:
    return _base_url(url).removesuffix(DISCOVERY)


Token = Annotated[SecretStr, AfterValidator(_header_safe)]
BaseUrl = Annotated[str, AfterValidator(_base_url)]


class ConsoleSettings(RetentionSettings):
    console_port: int = Field(default=8401, ge=0, le=65535, description="Port of the console's pages and API.")
    owner_token: Token | None = Field(
        default=None, description="Token of the first Owner of the organization `default`. Ignored once that exists."
    )
    edge_url: BaseUrl | None = Field(
        default=None, description="The edge's URL as callers reach it, for the examples on the console's pages."
    )
    console_url: BaseUrl | None = Field(
        default=None, description="The console's URL as browsers reach it, for links in Slack and for single sign-on."
    )
    console_proxies: int = Field(
        default=0,
        ge=0,
        le=8,
        description="Reverse proxies in front of the console. Above 0, X-Forwarded-For gives a client's address.",
    )
    console_drain_seconds: float = Field(
        default=10, ge=0, le=600, description="How long a stopping console lets requests under way finish."
    )
    max_subscribers: int = Field(
        default=1000, ge=1, description="Event streams that one console keeps open; an organization may have a tenth."
    )
    webhook_key: SecretStr | None = Field(
        default=None,
        min_length=16,
        description="Secret from which webhooks' signing secrets are derived; the same on every console. "
        "Unset, the owner token setting serves.",
    )
    webhook_allow_private: bool = Field(default=False, description="Let webhooks reach private and loopback addresses.")
    oidc_issuer: Annotated[str, AfterValidator(_issuer)] | None = Field(
        default=None, description="Issuer URL of the OpenID Connect provider. Setting it turns single sign-on on."
    )
    oidc_client_id: str | None = Field(default=None, min_length=1, description="The console's id at that provider.")
    oidc_client_secret: SecretStr | None = Field(
        default=None, min_length=1, description="The console's secret at that provider."
    )
    oidc_roles: dict[str, Role] = Field(
        default={}, description='The role that each group gives, such as {"platform": "admin", "eng": "developer"}.'
    )
    oidc_groups_claim: str = Field(default="groups", min_length=1, description="The claim that lists a user's groups.")
    oidc_scopes: str = Field(
        default="",
        description="The scopes that a sign-in asks for. Unset, openid profile email, and groups if offered.",
    )
    oidc_org: str = Field(default=DEFAULT_ORG, description="The id of the organization that those who sign in join.")

    @model_validator(mode="after")
    def _whole_sign_on(self) -> Self:
        own = ("oidc_issuer", "oidc_client_id", "oidc_client_secret", "oidc_roles")
        missing = [f"RUNBREAKER_{name.upper()}" for name in (*own, "console_url") if not getattr(self, name)]
        if missing and any(getattr(self, name) for name in own):
            raise ValueError(f"Single sign-on also needs {', '.join(missing)}.")
        if self.oidc_scopes and "openid" not in self.oidc_scopes.split():
            raise ValueError("RUNBREAKER_OIDC_SCOPES must be scopes with spaces between, and `openid` one of them.")
        return self


class ApiSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    console_url: BaseUrl | None = Field(
        default=None, description="Where the console is. Unset, it is at --host and --console-port."
    )
    host: str = Field(default="127.0.0.1", min_length=1, description="The address that the console listens on.")
    console_port: int = Field(default=8401, ge=0, le=65535, description="The port that the console listens on.")
    token: Token | None = Field(default=None, description="A member's token.")
