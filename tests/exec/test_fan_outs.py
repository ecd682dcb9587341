"""An agent that fans out under `exec --budget 1`, and ignores every error."""

import uuid

import pytest

from tests.support.agents.fan_outs import FAN_OUTS, MESSAGES, PROMPT, FanOut
from tests.support.agents.under_exec import private, python, run_exec
from tests.support.standins.provider import PATHS, behave

AGENT = """
from concurrent.futures import ThreadPoolExecutor
path, body, cheap, dear, calls = {!r}
provider = "ANTHROPIC" if path.endswith("/messages") else "OPENAI"
url = os.environ[provider + "_BASE_URL"].removesuffix("/v1") + path
key = dict(authorization="Bearer " + os.environ["OPENAI_API_KEY"])
key["content-type"] = "application/json"
def send(how):
    try:
        reply = urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), key | how))
    except urllib.error.HTTPError as error:
        reply = error
    return reply.status, reply.read().decode()
for _ in range(3):
    assert send(cheap)[0] == 200
with ThreadPoolExecutor(calls) as threads:
    replies = list(threads.map(send, [dear] * calls))
print(sum(status == 200 and "budget_exceeded" not in text for status, text in replies))
"""
PACED = {"output_tokens": 8000, "tokens_per_second": 1000, "tokens_per_chunk": 100}
CASES = {
    "plain calls": FAN_OUTS["a run"],
    "responses": FanOut(
        {"model": "gpt-4o", "input": PROMPT, "stream": True}, PACED, 0.0825, api="responses", calls=24, slack=0.48
    ),
    "messages": FanOut(
        {"model": "claude-sonnet-4-5", "max_tokens": 64_000, "messages": MESSAGES, "stream": True},
        PACED,
        0.123,
        api="messages",
        calls=24,
        slack=0.72,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_it_is_billed_no_more_than_the_bound_keeps_a_whole_reply_and_exits_124(name, provider):
    case, tag = CASES[name], uuid.uuid4().hex
    cheap, dear = behave(tag=tag, **case.cheap), behave(tag=tag, **case.dear, delay=0.1)
    agent = python(AGENT.format((PATHS[case.api], case.body, cheap, dear, case.calls)))
    done = run_exec("--budget 1", agent, private(provider))
    assert done.returncode == 124, done.stderr
    assert int(done.stdout) >= 1
    assert 0.8 <= provider.billed(tag) / 10**9 <= case.bound
