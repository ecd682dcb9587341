"""The edge's figures. A call only adds to plain integers; Prometheus's objects are made when it asks."""

from bisect import bisect_left
from collections.abc import Awaitable, Callable, Iterator
from itertools import accumulate
from typing import Final, Literal, get_args

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from runbreaker.edge.refusals import REFUSALS
from runbreaker.schemas.commands import Bill
from runbreaker.schemas.money import DOLLAR

Outcome = Literal["served", "provider_error", "broken", "hung_up", "cut", "repeated", "unreachable", "invalid"]

_PREFIX: Final = "runbreaker_edge_"
_BOUNDS: Final = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 300.0)


class Metrics(Collector):
    def __init__(self) -> None:
        self.calls: dict[str, int] = dict.fromkeys(get_args(Outcome), 0)
        self.refusals = dict.fromkeys(REFUSALS, 0)
        self.spend = 0
        self.estimated = 0
        self._admissions = [0] * (len(_BOUNDS) + 1)
        self._admission_seconds = 0.0
        self._gauges: list[tuple[str, str, Callable[[], float]]] = []
        self.scrape: Callable[[], Awaitable[bytes]] = self._alone  # replaced where processes share a port
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        self._gauges.append((name, meaning, read))

    def count_call(self, outcome: Outcome, bill: Bill | None = None) -> None:
        self.calls[outcome] += 1
        if bill is not None:
            self.count_spend(bill)

    def count_spend(self, bill: Bill) -> None:
        self.spend += bill.cost
        self.estimated += bill.estimated

    def admission_took(self, seconds: float) -> None:
        self._admissions[bisect_left(_BOUNDS, seconds)] += 1
        self._admission_seconds += seconds

    def render(self) -> bytes:
        return generate_latest(self._registry)

    async def _alone(self) -> bytes:
        return self.render()

    def collect(self) -> Iterator[Metric]:
        yield _labelled("calls", "Admitted model calls, by how they ended.", "outcome", self.calls)
        yield _labelled("refusals", "Requests that the edge refused.", "code", self.refusals)
        yield CounterMetricFamily(_PREFIX + "spend_dollars", "What this edge's model calls cost.", self.spend / DOLLAR)
        yield CounterMetricFamily(_PREFIX + "estimated_calls", "Calls charged an estimate.", self.estimated)
        buckets = list(zip([*map(str, _BOUNDS), "+Inf"], accumulate(self._admissions), strict=True))
        meaning = "Time from asking the ledger to its verdict, waiting for budget included."
        yield HistogramMetricFamily(_PREFIX + "admission_seconds", meaning, buckets, self._admission_seconds)
        for name, meaning, read in self._gauges:
            yield GaugeMetricFamily(_PREFIX + name, meaning, read())


def without_spend(figures: bytes) -> bytes:
    """Every caller can reach /metrics, and could tell from the total what the others spend."""
    name = f"{_PREFIX}spend_dollars".encode()
    return b"".join(line for line in figures.splitlines(keepends=True) if name not in line)


def _labelled(name: str, meaning: str, label: str, counts: dict[str, int]) -> Metric:
    family = CounterMetricFamily(_PREFIX + name, meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family
