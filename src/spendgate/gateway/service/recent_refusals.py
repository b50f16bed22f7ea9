"""The last call that each budget refused through this gateway, for as long as it has admitted none since.

It is kept apart for each budget that the call was made under, so that no tenant learns of another's calls.
"""

import threading
import time
from typing import NamedTuple

from spendgate.budgets.amounts import Limit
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
        # By a budget that the call was made under, and then by the one that refused it.
        self._under: dict[str, dict[str, LastRefusal]] = {}
        self._lock = threading.Lock()

    def hear(self, budget: Budget, event: Held | Settled | Refused) -> None:
        if isinstance(event, Held) and self._under and event.hold.amount.model_calls:
            self._forget([each.name for each in budget.chain])
        elif isinstance(event, Refused) and isinstance(event.error, BudgetExceeded):
            bound = BindingLimit.of(event.error.details, "")
            if bound.needed:
                last = LastRefusal(_BY_SETTING[bound.limit], bound.needed, time.time())
                with self._lock:
                    for each in budget.chain:
                        self._under.setdefault(each.name, {})[bound.budget] = last

    def under(self, budget: str) -> dict[str, LastRefusal]:
        """Of the calls of this budget and its descendants, by the budget that refused them."""
        with self._lock:
            return dict(self._under.get(budget, {}))

    def _forget(self, chain: list[str]) -> None:
        """Each of these budgets has admitted a model call."""
        with self._lock:
            for name in filter(self._under.__contains__, chain):
                refusals = self._under[name]
                for refuser in chain:
                    # Model calls still pass where only tool calls have run out.
                    if (last := refusals.get(refuser)) and last.limit is not Limit.TOOL_CALLS:
                        del refusals[refuser]
                if not refusals:
                    del self._under[name]
