"""What the provider billed against each budget. This side of every comparison owes nothing to spendgate's count."""

from collections import defaultdict
from datetime import datetime
from zoneinfo import ZoneInfo

from spendgate.budgets.amounts import Amount, Limit
from tests.simulation.world import Violation

_PERIOD_FORMATS = {None: "", "day": "%F", "week": "%G-W%V", "month": "%Y-%m"}


class Bill:
    """Dollars, tokens and calls are as the provider saw them, and tool calls as the client did."""

    def __init__(self, name, caps, per=None, timezone="UTC"):
        self.name = name
        self.caps = caps  # The highest that it has had.
        self._caps_since = [(0, caps)]
        self.exact = True  # Every call so far ended with its usage, and nothing died.
        self.by_allowance = False  # An allowance was charged, and it bounds only dollars and what has a cap.
        self.moments = {}  # The time of the last call in each period.
        self._totals = defaultdict(Amount)
        self._per, self._zone = per, ZoneInfo(timezone)

    def change_caps(self, caps, at):
        self._caps_since.append((at, caps))
        self.caps = caps._make(None if new is None else max(old, new) for old, new in zip(self.caps, caps, strict=True))

    def totals(self):
        return self._totals.copy()

    def check_admission(self, who, held, at, totals_before):
        """A cap that has been lowered applies at once, though what was billed before may be above it."""
        since, caps = self._caps_since[-1]
        billed = totals_before[self._period(at)]
        for cap, before, more in zip(caps, billed, held, strict=True) if at > since > 0 else ():
            if cap is not None and more and before + more > cap:
                raise Violation("overspent", f"{who} holds {held} beside {billed}; the caps of {self.name} are {caps}")

    def add(self, amount, at):
        period = self._period(at)
        self.moments[period] = max(at, self.moments.get(period, at))
        self._totals[period] = total = self._totals[period].plus(amount)
        for field, cap, billed in zip(Amount._fields, self.caps, total, strict=True):
            if cap is not None and billed > cap:
                raise Violation("overspent", f"{self.name} {period} was billed {billed} {field}; its cap is {cap}")

    def compare(self, where, recorded, at=0):
        billed = self._totals[self._period(at)]
        if self.caps[Limit.TOOL_CALLS] is None:
            billed = billed._replace(tool_calls=0)  # No provider bills them, so only a cap makes them matter.
        if self.by_allowance:
            counts = zip(billed[1:], self.caps[1:], strict=True)
            billed = Amount(billed.nano_usd, *(0 if cap is None else count for count, cap in counts))
        compare(f"{self.name} in {where}", recorded, billed, self.exact)

    def in_one_period(self, one, other):
        return self._period(one) == self._period(other)

    def _period(self, at):
        return datetime.fromtimestamp(at // 1, self._zone).strftime(_PERIOD_FORMATS[self._per]) if self._per else ""


def compare(what, recorded, billed, exact):
    if any(ours < theirs for ours, theirs in zip(recorded, billed, strict=True)):
        raise Violation("under-recorded", f"{what} has {recorded}, and the bill is {billed}")
    if exact and recorded[:3] != billed[:3]:
        raise Violation("over-recorded", f"{what} has {recorded} with nothing unknown, and the bill is {billed}")
