"""Notices thresholds and first refusals. A call only notes its budget here; a thread does the rest."""

import atexit
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from cachetools import LRUCache

from spendgate.alerts import messages
from spendgate.alerts.outbox import Outbox
from spendgate.budgets.amounts import Limit
from spendgate.errors import BudgetExceeded, DeadlineExceeded, SpendgateError, StoreError, Unmeterable
from spendgate.gate.budget import Budget, Left
from spendgate.gate.events import Refused, Settled
from spendgate.gate.gate import GATE
from spendgate.providers.config import Alerts
from spendgate.providers.egress import Egress

if TYPE_CHECKING:
    from spendgate.budgets.store.store import Store

LAST_WAIT_S = 3.0  # For undelivered alerts, when the process ends.
_CHECK_S = 0.5  # The least time between two checks, each of which is one transaction for each store.
_REMEMBERED_ALERTS = 10_000
_LIMITS = {*(limit.setting for limit in Limit), "stop_at_usd", "deadline", "assert", "breach"}


class Alerter:
    """No method but `close` waits for a store or for the network."""

    def __init__(self, settings: Alerts, egress: Egress, tell: Callable[[str], None]) -> None:
        self.settings = settings
        self.outbox = Outbox(settings.webhook, egress, tell)
        self._pid = os.getpid()
        self._noted: dict[Budget, SpendgateError | None] = {}  # To be checked, each with its first refusal since.
        self._noting = threading.Lock()
        self._checking = threading.Lock()
        self._wake = threading.Event()
        self._is_closed = False
        self._sent: WeakKeyDictionary[Budget, set[str]] = WeakKeyDictionary()  # For budgets that no store keeps.
        self._recorded: LRUCache[tuple[Store, str, int, str], bool] = LRUCache(_REMEMBERED_ALERTS)
        threading.Thread(target=self._work, name="spendgate-alerts", daemon=True).start()
        atexit.register(self.close)

    def watch(self, budget: Budget) -> None:
        """Alert on this budget and its ancestors. A threshold that its ledger had passed already is not repeated."""
        self._sent[budget] = {key for key, _ in self._due(budget, None)}
        budget.listen(partial(self.hear, budget), Settled | Refused)

    def send(self, event: str, text: str, **fields: object) -> None:
        """Post an alert of another kind, once."""
        self.outbox.add(messages.body(event, text, **fields))

    def hear(self, budget: Budget, event: Settled | Refused) -> None:
        """A listener, once given the budget whose chain it is to check."""
        if isinstance(event, Settled):
            self._note(budget, None)
        elif _is_by_a_limit(error := event.error):
            self._note(budget, None)
            if refuser := next((each for each in budget.chain if each.name == error.details.get("budget")), None):
                self._note(refuser, error)

    def close(self) -> None:
        if self._is_closed or os.getpid() != self._pid:
            return
        self._is_closed = True
        self._wake.set()
        self._check()
        self.outbox.close(LAST_WAIT_S)

    def _note(self, budget: Budget, refusal: SpendgateError | None) -> None:
        with self._noting:
            if not self._noted:
                self._wake.set()
            self._noted[budget] = self._noted.get(budget) or refusal

    def _work(self) -> None:
        while self._wake.wait() and not self._is_closed:
            self._check()
            time.sleep(_CHECK_S)

    def _check(self) -> None:
        with self._checking:
            with self._noting:
                noted, self._noted = self._noted, {}
                if not self._is_closed:
                    self._wake.clear()
            named: dict[Store, dict[Budget, SpendgateError | None]] = defaultdict(dict)
            for budget in dict.fromkeys(each for below in noted for each in below.chain):
                if budget.is_named and budget.store:
                    named[budget.store][budget] = noted.get(budget)
                else:
                    self._check_own(budget, noted.get(budget))
            for store, budgets in named.items():
                try:
                    self._check_named(store, budgets)
                except StoreError:
                    for budget, refusal in budgets.items():
                        self._note(budget, refusal)

    def _check_own(self, budget: Budget, refusal: SpendgateError | None) -> None:
        sent = self._sent.setdefault(budget, set())
        for key, write in self._due(budget, refusal):
            if key not in sent:
                sent.add(key)
                self.outbox.add(write())

    def _check_named(self, store: "Store", budgets: dict[Budget, SpendgateError | None]) -> None:
        """From the store's figures, which include the calls of other processes."""
        from spendgate.budgets.store.alerts import StoredAlert, record_alert
        from spendgate.gate import named

        due = {}
        with store.transaction() as transaction:
            update = named.read(store, transaction, budgets)
            with GATE.lock:
                update()
                for budget, refusal in budgets.items():
                    for key, write in self._due(budget, refusal) if budget.stored else ():
                        assert budget.stored
                        alert = store, budget.name, budget.stored.period.start, f"{self.outbox.receiver} {key}"
                        if alert not in self._recorded:
                            due[alert] = write()
            for (_, name, period, key), body in due.items():
                record_alert(transaction, StoredAlert(name, period, key, body))
        self._recorded.update(dict.fromkeys(due, True))
        if due:
            self.outbox.look_in(store)

    def _due(self, budget: Budget, refusal: SpendgateError | None) -> Iterator[tuple[str, Callable[[], str]]]:
        """The key of each alert that the budget's state calls for, and how to write it.

        A budget that never resets has no next period in which to alert again, so it does once its caps change.
        """
        caps = "" if budget.resets else f" of {tuple(budget.caps)}"
        is_pinned_copy = budget.stored and not budget.is_named  # The named budget itself has the same thresholds.
        own = [
            Left(budget.name, limit, cap, budget.spent[limit], budget.held[limit], budget.resets)
            for limit in Limit
            if (cap := budget.caps[limit]) and not is_pinned_copy
        ]
        if used := max(own, key=lambda left: left.share_spent, default=None):
            for percent in self.settings.at:
                if used.spent * 100 >= used.cap * percent:
                    yield f"{percent:03}{caps}", partial(messages.threshold_reached, budget, used, percent)
        if refusal:
            yield f"refused{caps}", partial(messages.first_refusal, budget, refusal)


def _is_by_a_limit(error: SpendgateError) -> bool:
    """Not so a model that is not allowed, or a request that cannot be metered: other calls still pass."""
    by_budget = isinstance(error, BudgetExceeded | DeadlineExceeded) and not isinstance(error, Unmeterable)
    return by_budget and error.details.get("limit") in _LIMITS
