"""A long chat whose text is left undecoded gets the same quote, step or refusal as one that is decoded."""

import json
import random

from runbreaker.metering.apis import chat, chat_text
from runbreaker.metering.request import InvalidBodyError
from runbreaker.metering.steps.last_step import Fingerprints, last_step
from tests.metering.metering import call

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
USE = {"id": "call_12345678", "type": "function", "function": {"name": "read", "arguments": "{}"}}
FIELDS = {
    "role": ["user", "assistant", "tool", "system", None],
    "content": ["Go on.", 'é\n"', "", None, [IMAGE], [{"type": "text", "text": "a"}], IMAGE, [], 5, "\udc00", "\ud800"],
    "tool_calls": [[USE], None],
    "type": ["message", "item_reference", "image"],
    "output": [[IMAGE], "done"],
    "audio": [{"id": "audio_1"}, None],
    "cache_control": [{"ttl": "1h"}],
    "id": ["msg_1"],
}


def message(chance):
    usual = ("role", "content", "tool_calls")
    names = [name for name in FIELDS if chance.random() < (0.9 if name in usual else 0.05)]
    return {name: chance.choice(FIELDS[name][: None if chance.random() < 0.3 else 3]) for name in names}


def outcome(body):
    try:
        made = call("chat", body)
    except InvalidBodyError as error:
        return str(error)
    conversation = made.take_conversation()
    return made.quote, conversation and last_step(conversation, Fingerprints("secret"), "")


def test_it_is_read_alike_either_way(monkeypatch):
    chance = random.Random(1)
    conversations = [
        [{"role": "system", "content": "word " * 5000}, *(message(chance) for _ in range(chance.randrange(6)))]
        for _ in range(1000)
    ]
    bodies = [json.dumps({"model": "m", "messages": messages}).encode() for messages in conversations]
    assert all(map(chat_text.is_long_text, bodies))
    undecoded = list(map(outcome, bodies))
    monkeypatch.setattr(chat, "is_long_text", lambda body: False)
    assert undecoded == list(map(outcome, bodies))


def test_bad_utf_8_in_a_long_chat_is_refused():
    assert "UTF-8" in outcome(b'{"model": "m", "messages": [{"role": "user", "content": "\xff%b"}]}' % (b"a" * 30_000))
