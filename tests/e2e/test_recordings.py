"""Real providers' replies pass through an edge unchanged, in pieces, and are receipted with their recorded counts."""

import json
import random
from decimal import Decimal
from pathlib import Path

import pytest

from tests.support.standins.provider import behave

RECORDINGS = Path(__file__).parents[3] / "shared/cases/provider_replies.jsonl"
TOKENS = ("model", "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")


@pytest.mark.skipif(not RECORDINGS.exists(), reason="the recorded replies are not in ../shared/cases")
def test_every_recorded_reply_arrives_unchanged_and_gives_its_counts(agent):
    cases = [json.loads(line) for line in RECORDINGS.read_bytes().splitlines()]
    assert len(cases) == 60
    # The recorded errors ask for models that do not exist.
    agent.change("PATCH", "/policy", fallback_price={"input_per_mtok": "1", "output_per_mtok": "1"})
    for case in cases:
        name, body = case["name"], case["body"].encode()
        cuts = sorted(random.Random(name).sample(range(1, len(body)), 6))
        pieces = [body[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        agent.provider.replays[name] = case["status"], case["content_type"], pieces
        reply = agent.post(case["path"], behave(replay=name, chunk_delay=0.002), run=name, json=case["request"])
        assert (reply.status_code, reply.headers["content-type"]) == (case["status"], case["content_type"]), name
        assert reply.content == body, name

    for case in cases:
        name, expect = case["name"], case["expect"]
        if name == "responses-background-queued":
            assert Decimal(agent.org.run(name)["held_usd"]) > 0
            continue
        (receipt,) = agent.served(name)
        assert (Decimal(receipt["cost_usd"]) == 0) == bool(expect.get("error")), name
        if expect.get("usage_missing"):
            assert receipt["estimated"], name
        elif not expect.get("error"):
            assert {field: receipt[field] for field in TOKENS} == {field: expect[field] for field in TOKENS}, name
