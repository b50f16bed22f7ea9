"""How far ahead of its spend a run's ledger states what it can have spent."""

from spendgate.budgets.amounts import NOTHING, Amount, Caps, Limit
from spendgate.gate.budget import Budget

SHARE = 50  # The margin is one part in so many of the cap.
_UNCAPPED_MARGIN_NANO = 50_000_000


class AllowancePlan:
    """The spend, the most that was held lately, and a margin; never more than the cap.

    It bounds dollars and whatever else the ledger limits. A call within it waits for no disk.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._peak = self._earlier_peak = NOTHING
        self._renew_past = Caps(0)

    def note_holds(self) -> bool:
        """After a grant. Returns whether half the margin is gone, so that the allowance should move on."""
        budget = self._budget
        self._peak = Amount._make(map(max, self._peak, budget.held))
        return not self._renew_past.admits(budget.spent.plus(budget.held))

    def forget_earlier_holds(self) -> None:
        """After two of these with nothing in flight, only the margin is left."""
        self._earlier_peak, self._peak = self._peak, self._budget.held

    def allowance(self) -> Caps:
        """The one to state now. Called under the gate's lock."""
        return Caps._make(map(self._allowance, Limit))

    def stated(self, allowance: Caps) -> None:
        self._renew_past = Caps._make(
            most if most is None or most == cap else most - (self._margin(limit) or 0) // 2
            for limit, most, cap in zip(Limit, allowance, self._budget.caps, strict=True)
        )

    def _allowance(self, limit: Limit) -> int | None:
        if (margin := self._margin(limit)) is None:
            return None
        cap, spent, held = self._budget.caps[limit], self._budget.spent[limit], self._budget.held[limit]
        if self._budget.policy:  # Anything beyond what its asserts admitted could break them, if it were charged.
            return spent + held
        wanted = spent + max(held, self._peak[limit], self._earlier_peak[limit]) + margin
        return wanted if cap is None else max(min(wanted, cap), spent + held)

    def _margin(self, limit: Limit) -> int | None:
        budget = self._budget
        if budget.policy:  # A ledger's own asserts may limit anything, by any amount.
            return 0
        if (cap := budget.caps[limit]) is not None:
            return cap // SHARE
        if limit is not Limit.USD:
            return None
        above = budget.left(limit)
        return above.cap // SHARE if above else max(_UNCAPPED_MARGIN_NANO, budget.spent.nano_usd // SHARE)
