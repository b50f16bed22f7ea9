"""A call's claim on its budgets, from the grant to the one settlement that ends it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from spendgate.budgets.admission import Balance, Demand, Refused, decide
from spendgate.budgets.limits import NOTHING, Amount
from spendgate.budgets.records import Entry, Line, Outcome
from spendgate.budgets.store.transaction import Posting
from spendgate.calls import refusals
from spendgate.calls.scope import Account, Scope

if TYPE_CHECKING:
    from spendgate.metering.interface import Quote


def worst_entry(quote: "Quote", limit: int, step: int, at: float) -> Entry:
    """What is charged if nothing more is ever heard of the call."""
    demand = quote.demand
    return Entry(
        step,
        at,
        quote.label,
        quote.worst_case(limit),
        "assumed",
        demand.model_calls,
        demand.tool_calls,
        limit if limit < demand.requested else None,
        unpriced=demand.unpriced is not None,
    )


class Hold:
    """Made by the gate, under its lock. The call may be sent with an output limit of `limit`."""

    def __init__(
        self,
        scope: Scope,
        accounts: Sequence[Account],
        balances: Sequence[Balance],
        limit: int,
        posting: Posting,
        holds_tool_calls: bool,
    ) -> None:
        self.scope = scope
        self.limit = limit
        self.worst = posting.entry
        self.amount = self.worst.amount
        self.posting = posting
        self.entry: Entry | None = None  # Set by the settlement.
        self.orphaned = False  # Its caller has hung up, and it is being read on to the usage.
        self.caps_dollars = any(balance.caps[0] is not None for balance in balances)
        self.caps_tokens = any(balance.caps[1] is not None for balance in balances)
        self.holds_tool_calls = holds_tool_calls  # Then each tool call needs a durable hold of its own.
        self._accounts = accounts
        self._tool_calls = 0
        for account in accounts:
            account.held = account.held.plus(self.amount)
        for each in scope.chain:
            each.holds[self] = None

    @property
    def enforced_limit(self) -> int | None:
        """The limit to write into the request, or None where no budget depends on the reply's length."""
        return self.limit if self.caps_dollars or self.caps_tokens else None

    def use_tools(self, count: int) -> None:
        """Count tool calls in this call's reply against the budgets in this process, all of them or none."""
        with self.scope.gate.lock:
            demand = Demand(0, 0, 0, 0, model_calls=0, tool_calls=count)
            verdict = decide([account.balance for account in self._accounts], demand, may_wait=False)
            if isinstance(verdict, Refused):
                error = refusals.exhausted(verdict, self.worst.step)
                self.scope.report(error)
                raise error
            self._tool_calls += count
            if self.entry is None:
                for account in self._accounts:
                    account.held = account.held.plus(Amount(tool_calls=count))

    def settle(self, outcome: Outcome, *, overrun: bool = False) -> Entry:
        """Replace the hold by what happened. Only the first settlement counts, so any clean-up may call this.

        An `overrun` is a reply that was cut off for passing its limit: a breach, though its cost is not known.
        """
        gate = self.scope.gate
        with gate.lock:
            if self.entry is None:
                self.entry = entry = self._entry(outcome, overrun)
                held = self.amount.plus(Amount(tool_calls=self._tool_calls))
                charged = NOTHING if entry.state == "unsent" else entry.amount
                for account in self._accounts:
                    account.held = account.held.minus(held)
                    account.spent = account.spent.plus(charged)
                for scope in self.scope.chain:
                    del scope.holds[self]
                    if entry.state != "unsent":
                        scope.record(entry)
                    if entry.breach:
                        scope.breached(refusals.breached(scope.name, entry, *self.amount[:2]))
                gate.settled(self)
            return self.entry

    def _entry(self, outcome: Outcome, overrun: bool) -> Entry:
        step, at, label, lines, _, model_calls, tool_calls, lowered_to, _, _, unpriced = self.worst
        if outcome.state != "assumed":
            lines = outcome.lines or (Line(lines[0].model, lines[0].rates),)
        breach = (self.caps_dollars and sum(line.nano_usd for line in lines) > self.amount.nano_usd) or (
            self.caps_tokens and sum(line.tokens for line in lines) > self.amount.tokens
        )
        breach = breach or (overrun and outcome.state == "assumed")
        cut = outcome.hit_limit and lowered_to is not None
        tool_calls += self._tool_calls
        return Entry(step, at, label, lines, outcome.state, model_calls, tool_calls, lowered_to, cut, breach, unpriced)
