"""A user's agent: the official SDKs pointed at a deployment's edges in turn."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import cache
from itertools import cycle

import anthropic
import openai
import pytest
from google import genai

from tests.support.deployment import checked, http
from tests.support.standins.provider import PROMPT, behave, call_c

C = Decimal("0.0105")  # what call C costs
EIGHTIETH = {"model": "gpt-4o", "max_tokens": 1000}  # $0.0125, when it uses its whole limit
MESSAGES = [{"role": "user", "content": PROMPT}]
_RUN_HEADERS = {
    "run": "x-recovea-run-id",
    "budget": "x-recovea-run-budget",
    "ttl": "x-recovea-run-ttl",
    "mode": "x-runbreaker-run-mode",
    "parent": "x-runbreaker-run-parent",
    "tags": "x-runbreaker-tags",
}


@cache
def _pool(sdk):
    return sdk.DefaultHttpxClient(trust_env=False)


class Agent:
    """Each call takes `run`, `budget` and the other run headers by name, `key`, and the stand-in's behaviour."""

    def __init__(self, org, provider):
        self.org, self.provider = org, provider
        self.tag = uuid.uuid4().hex
        self.edges = cycle(org.edges)

    def headers(self, run="r", **how):
        given = {"run": run} | {name: how.pop(name, None) for name in _RUN_HEADERS if name != "run"}
        return {_RUN_HEADERS[name]: value for name, value in given.items() if value} | behave(tag=self.tag, **how)

    def _client(self, sdk, make, path, key=None, retries=0, **how):
        return make(
            base_url=next(self.edges) + path,
            api_key=key or self.org.key,
            default_headers=self.headers(**how),
            max_retries=retries,
            http_client=_pool(sdk),
        )

    def openai(self, **how):
        return self._client(openai, openai.OpenAI, "/v1", **how)

    def anthropic(self, **how):
        return self._client(anthropic, anthropic.Anthropic, "", **how)

    def gemini(self, **how):
        options = {"base_url": next(self.edges), "headers": self.headers(**how), "httpx_client": http}
        return genai.Client(api_key=self.org.key, http_options=options)

    def chat(self, fields=None, **how):
        """Call C, or C with other fields, through the OpenAI SDK. Gives the reply's headers."""
        return self.openai(**how).chat.completions.with_raw_response.create(**call_c(**fields or {})).headers

    def refused(self, fields=None, **how):
        """The SDK's error for a call that must not reach the provider."""
        before = len(self.seen)
        with pytest.raises(openai.APIStatusError) as caught:
            self.chat(fields, **how)
        assert len(self.seen) == before
        assert "x-runbreaker-refusal" in caught.value.response.headers
        return caught.value

    def statuses(self, count, fields=None, **how):
        """The status of each of `count` calls made at once, sorted."""

        def status(_):
            try:
                self.chat(fields, **how)
            except openai.APIStatusError as error:
                return error.status_code
            return 200

        with ThreadPoolExecutor(count) as threads:
            return sorted(threads.map(status, range(count)))

    def post(self, path, headers=None, run="r", budget=None, **options):
        """A request without an SDK."""
        own = {"authorization": f"Bearer {self.org.key}"} | self.headers(run, budget=budget)
        return http.post(next(self.edges) + path, headers=own | (headers or {}), **options)

    def change(self, method, path, **body):
        """A change by the organization's Owner, which every edge has when this returns."""
        answer = checked(self.org.api(method, path, json=body))
        self.org.sync()
        return answer

    @property
    def seen(self):
        return self.provider.seen(self.tag)

    @property
    def billed(self):
        return Decimal(self.provider.billed(self.tag)) / 10**9

    def served(self, run="r", count=1):
        receipts = self.org.receipts(run, "served", count)
        assert len(receipts) == count
        return receipts

    def costs(self, run="r", count=1):
        return [Decimal(receipt["cost_usd"]) for receipt in self.served(run, count)]


def line_of(error):
    """Status, code, scope and window."""
    headers = error.response.headers
    return error.status_code, error.code, headers.get("x-recovea-budget-scope"), headers.get("x-recovea-budget-window")


RUN_LINE = (402, "budget_exceeded", "run", "run")
