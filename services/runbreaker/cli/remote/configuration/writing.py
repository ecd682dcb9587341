"""A configuration as YAML, with no secret, and with the same bytes while nothing changes."""

import re
from collections import Counter
from typing import Any, Final

import yaml
from yarl import URL

from runbreaker.cli.display import harmless
from runbreaker.cli.remote.configuration.state import Body, State, Webhook, concealed

_PLAIN_PATH: Final = re.compile(r"([/_-]([a-z]{0,16}|v[0-9]))*")
_MONEY: Final = ("_usd", "_per_mtok")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if text.isprintable() else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def write(state: State) -> bytes:
    tags: dict[str, Body] = {}
    for (name, value), caps in sorted(state.tags.items()):
        tag = tags.setdefault(name, {})
        if value:
            tag.setdefault("values", {})[value] = _each(caps)
        else:
            tag["caps"] = _each(caps)
    names, keys = Counter(key.body["name"] for key in state.keys), []
    for key in state.keys:
        fields = key.body | {"caps": _each(key.caps), "id": key.id if names[key.body["name"]] > 1 else ""}
        keys.append({name: brief(name, value) for name, value in fields.items() if value})
    file = {
        "policy": {name: brief(name, value) for name, value in state.policy.items()},
        "prices": _each(state.prices),
        "caps": _each(state.caps),
        "tags": tags,
        "keys": keys,
        "webhooks": [_webhook(webhook) for webhook in state.webhooks],
    }
    text = yaml.dump(file, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=4096)
    # PyYAML leaves invisible characters raw. They are all within double quotes, where YAML reads Python's escapes.
    return "\n".join(map(harmless, text.split("\n"))).encode()


def brief(name: str, value: Any) -> Any:
    """A field's value without nulls inside it, and with dollars as people write them."""
    if isinstance(value, dict) and name != "tags":
        return {inner: brief(inner, each) for inner, each in value.items() if each is not None}
    return re.sub(r"(\.\d\d\d*?)0*$", r"\1", value) if isinstance(value, str) and name.endswith(_MONEY) else value


def public_url(webhook: Webhook) -> str:
    """The URL if it is made of plain words. Any other may be a credential, as Slack's always is."""
    text = str(webhook.body["url"])
    url = URL(text)
    plain = _PLAIN_PATH.fullmatch(url.raw_path) and not url.raw_query_string and not url.raw_fragment
    return text if plain and webhook.body["format"] != "slack" else concealed(text)


def _each(bodies: dict[str, Body]) -> dict[str, Body]:
    return {name: brief("", body) for name, body in bodies.items()}


def _webhook(webhook: Webhook) -> Body:
    url = public_url(webhook)
    return webhook.body | {"url": url} | ({"id": webhook.id} if url.endswith("/…") else {})
