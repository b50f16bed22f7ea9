"""Prometheus metrics. Those that anybody may read hold no amount and no budget's name."""

from collections.abc import Iterator, Sequence
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily

from spendgate.budgets.amounts import Limit
from spendgate.errors import BudgetExceeded, DeadlineExceeded
from spendgate.gate.budget import Hold
from spendgate.gate.events import Held, Refused, Settled
from spendgate.gate.gate import GATE
from spendgate.gateway.service.call_log import CallLog
from spendgate.gateway.service.provider_keys import KeyHealth
from spendgate.gateway.service.tree import BudgetView
from spendgate.gateway.service.uploads import BodyRoom

_FIGURES = {
    "cap": "Its own cap",
    "spent": "Spent in this period",
    "held": "Held by calls in flight",
    "left": "Left under the tightest of its own cap and its ancestors'",
}
_SECONDS = (0.005, 0.025, 0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    def __init__(self, log: CallLog, keys: KeyHealth, room: BodyRoom) -> None:
        self._keys = keys
        self.in_flight: set[Hold] = set()
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        in_flight = Gauge("spendgate_calls_in_flight", "Calls that have a hold", registry=registry)
        in_flight.set_function(lambda: len(self.in_flight))
        waiting = Gauge("spendgate_calls_waiting", "Calls that wait for room", registry=registry)
        waiting.set_function(lambda: len(GATE.waiting_under()))
        dropped = Gauge("spendgate_log_lines_dropped", "Lines that the log's reader did not take", registry=registry)
        dropped.set_function(lambda: log.dropped)
        bodies = Gauge("spendgate_body_bytes", "Request bodies in memory, or announced", registry=registry)
        bodies.set_function(lambda: room.used_bytes)
        self.reload_failed = Gauge("spendgate_reload_failed", "1 if the last reload was refused", registry=registry)
        self._requests = Counter("spendgate_requests", "Requests to providers' APIs", ["status"], registry=registry)
        self._calls = Counter("spendgate_calls", "Model calls, by how they ended", ["state"], registry=registry)
        self._refusals = Counter("spendgate_refusals", "Calls refused, by limit", ["limit"], registry=registry)
        self._breaches = Counter("spendgate_breaches", "Calls billed above their hold", registry=registry)
        self._seconds = Histogram("spendgate_request_seconds", "Time to answer", buckets=_SECONDS, registry=registry)
        self._by_status, self._by_state = cache(self._requests.labels), cache(self._calls.labels)

    def hear(self, event: Held | Settled | Refused) -> None:
        if isinstance(event, Held):
            self.in_flight.add(event.hold)
            if event.hold.entry:  # Its caller left just as it was granted.
                self.in_flight.discard(event.hold)
        elif isinstance(event, Settled):
            self.in_flight.discard(event.hold)
            if event.entry.state != "unsent":
                self._by_state(event.entry.state).inc(event.entry.model_calls)
            if event.entry.breach:
                self._breaches.inc()
        elif isinstance(error := event.error, BudgetExceeded | DeadlineExceeded):
            self._refusals.labels(error.details.get("limit", error.code)).inc()

    def answered(self, status: int, seconds: float) -> None:
        self._by_status(status).inc()
        self._seconds.observe(seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry) + generate_latest(self)

    def of_budgets(self, tree: Sequence[BudgetView]) -> bytes:
        return generate_latest(_BudgetFigures(tree))

    def collect(self) -> Iterator[GaugeMetricFamily]:
        rejected = GaugeMetricFamily("spendgate_key_rejected", "1 while it rejects our key", labels=["provider"])
        for provider in sorted(self._keys.rejected):
            rejected.add_metric([provider], 1)
        yield rejected


class _BudgetFigures:
    def __init__(self, tree: Sequence[BudgetView]) -> None:
        self._tree = tree

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for figure, meaning in _FIGURES.items():
            for limit in Limit:
                family = GaugeMetricFamily(
                    f"spendgate_budget_{figure}_{limit.name.lower()}", meaning, labels=["budget"]
                )
                for view in self._tree:
                    if (amount := _amount(view, figure, limit)) is not None:
                        family.add_metric([view.name], amount / 10**9 if limit is Limit.USD else amount)
                if family.samples:
                    yield family


def _amount(view: BudgetView, figure: str, limit: Limit) -> int | None:
    if figure == "left":
        return view.left[limit].amount if limit in view.left else None
    balance = view.balance
    return {"cap": balance.caps, "spent": balance.spent, "held": balance.held}[figure][limit]
