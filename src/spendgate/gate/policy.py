"""A ledger's own asserts, put in the terms of the admission rule."""

from bisect import bisect_left
from typing import TYPE_CHECKING

from spendgate.budgets.admission import Balance
from spendgate.budgets.amounts import Amount, Caps
from spendgate.gate import refusals
from spendgate.gate.budget import Budget, Policy
from spendgate.gate.reservation import worst_entry

if TYPE_CHECKING:
    from spendgate.metering.interface import Quote


class PolicyCheck:
    """Tests one call's worst case, beside those of the calls in flight, against a budget's policy."""

    def __init__(self, budget: Budget, policy: Policy, quote: "Quote", now: float) -> None:
        self.budget = budget
        self._policy = policy
        self._quote = quote
        self._now = now
        self.balance = self._as_balance()

    def objection(self, limit: int, *, in_flight: bool = True) -> str | None:
        others = [hold.worst for hold in self.budget.holds] if in_flight else []
        return self._policy([*others, worst_entry(self._quote, limit, self.budget.step, self._now)])

    def require(self, limit: int) -> None:
        if objection := self.objection(limit):
            raise refusals.against_policy(self.budget.name, objection, self.budget.step)

    def _as_balance(self) -> Balance:
        """A token cap with just the room that the asserts leave, now and once the calls in flight have settled."""
        demand = self._quote.demand
        room = self._room(in_flight=True)
        if room == demand.requested:
            return Balance(self.budget.name, Caps(tokens=demand.at(room).tokens))
        later = max(room, self._room(in_flight=False)) if self.budget.holds else room
        if later < 0:
            return Balance(self.budget.name, Caps(tokens=0, model_calls=0, tool_calls=0))
        cap = demand.at(later).tokens
        held = cap + 1 if room < 0 else cap - demand.at(room).tokens
        return Balance(self.budget.name, Caps(tokens=cap), held=Amount(tokens=held))

    def _room(self, in_flight: bool) -> int:
        requested = self._quote.demand.requested
        lowest = min(requested, self._quote.demand.minimum)
        if not self.objection(requested, in_flight=in_flight):
            return requested
        limits = range(lowest, requested)
        passing = bisect_left(limits, True, key=lambda limit: bool(self.objection(limit, in_flight=in_flight)))
        return limits[passing - 1] if passing else -1
