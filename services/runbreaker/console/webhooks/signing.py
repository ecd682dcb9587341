"""Webhooks' signing secrets. None is stored: each is derived from its salt and a secret that the consoles share.

A salt ends in a check of the secret that it was made under. So a console can tell which of its settings to use, and
holds deliveries back when it has neither, instead of sending signatures that the receiver would reject.
"""

import base64
import hmac
from typing import Final

from runbreaker.console.auth.credentials import new_hex
from runbreaker.console.settings import ConsoleSettings

NO_KEY: Final = (
    "Webhooks need a secret that all consoles share. The operator must set RUNBREAKER_WEBHOOK_KEY on each of them."
)
OTHER_KEY: Final = (
    "not sent: this console lacks the RUNBREAKER_WEBHOOK_KEY (or RUNBREAKER_OWNER_TOKEN) that the webhook was made "
    "under. Restore that setting, or add the webhook again"
)


def new_salt(settings: ConsoleSettings, seed: str = "") -> str | None:
    """None if the console has nothing to derive a secret from."""
    keys, nonce = _keys(settings), new_hex("salt", 24, seed)
    return _salt(keys[0], nonce) if keys else None


def secret_of(settings: ConsoleSettings, salt: str) -> str | None:
    """None if the salt was made under a secret that this console does not have."""
    nonce = salt.partition(".")[0]
    for key in _keys(settings):
        if _salt(key, nonce) == salt:
            return "whsec_" + base64.b64encode(_derive(key, "secret", nonce)).decode()
    return None


def _keys(settings: ConsoleSettings) -> list[bytes]:
    return [key.get_secret_value().encode() for key in (settings.webhook_key, settings.owner_token) if key]


def _salt(key: bytes, nonce: str) -> str:
    return f"{nonce}.{_derive(key, 'check', nonce)[:6].hex()}"


def _derive(key: bytes, purpose: str, nonce: str) -> bytes:
    return hmac.digest(key, f"runbreaker webhook {purpose} {nonce}".encode(), "sha256")
