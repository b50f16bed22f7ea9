"""The last call that each budget refused through this gateway, for as long as it has admitted none since."""

import threading
import time
from typing import NamedTuple

from spendgate.budgets.limits import Limit
from spendgate.errors import BudgetExceeded
from spendgate.gate.budget import Budget
from spendgate.gate.events import Held, Refused, Settled
from spendgate.ledger.facts import BindingLimit

_BY_SETTING = {limit.setting: limit for limit in Limit}


class LastRefusal(NamedTuple):
    limit: Limit
    needed: int
    at: float


class RecentRefusals:
    def __init__(self) -> None:
        self._by_budget: dict[str, LastRefusal] = {}
        self._lock = threading.Lock()

    def hear(self, budget: Budget, event: Held | Settled | Refused) -> None:
        if isinstance(event, Held) and self._by_budget and event.hold.amount.model_calls:
            with self._lock:
                for each in budget.chain:
                    # Model calls still pass where only tool calls have run out.
                    if (last := self._by_budget.get(each.name)) and last.limit is not Limit.TOOL_CALLS:
                        del self._by_budget[each.name]
        elif isinstance(event, Refused) and isinstance(event.error, BudgetExceeded):
            bound = BindingLimit.of(event.error.details, "")
            if bound.needed:
                with self._lock:
                    self._by_budget[bound.budget] = LastRefusal(_BY_SETTING[bound.limit], bound.needed, time.time())

    def of(self, budget: str) -> LastRefusal | None:
        return self._by_budget.get(budget)
