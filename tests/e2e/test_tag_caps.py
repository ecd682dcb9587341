"""One key serves every customer, each under a cap of their own."""

import re
from concurrent.futures import ThreadPoolExecutor

from tests.support.agents.agent import line_of
from tests.support.deployment import http
from tests.support.processes import eventually


def calls_waiting(edge):
    return float(re.search(r"(?m)^runbreaker_edge_calls_waiting (\S+)", http.get(f"{edge}/metrics").text)[1])


def test_parallel_calls_on_every_edge_stop_at_each_customers_cap_and_delay_no_other(agent):
    agent.change("PUT", "/tags/customer/caps/month", limit_usd="0.042", armed=True)
    with ThreadPoolExecutor(2) as threads:
        try:
            crowds = [
                threads.submit(agent.statuses, 64, run=None, tags=f"customer={name}", gate=agent.tag)
                for name in ("ada", "bo")
            ]
            eventually(lambda: len(agent.seen) + sum(map(calls_waiting, agent.org.edges)) == 128)
            for _ in agent.org.edges:
                agent.chat(run=None, tags="customer=cy")
            assert not any(crowd.done() for crowd in crowds)
        finally:
            agent.provider.release(agent.tag)
        assert [crowd.result() for crowd in crowds] == [[200] * 4 + [402] * 60] * 2
    assert line_of(agent.refused(run=None, tags="customer=ada")) == (402, "budget_exceeded", "tag", "month")
    agent.change("PUT", "/tags/customer/values/ada/caps/month", limit_usd="1", armed=True)
    agent.chat(run=None, tags="customer=ada")
