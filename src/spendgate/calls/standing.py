"""Every budget that one call counts against, as it stands while the gate decides."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from spendgate.budgets.admission import Balance
from spendgate.budgets.limits import Amount
from spendgate.budgets.store.transaction import Shared
from spendgate.calls.policy import PolicyCheck
from spendgate.calls.scope import Account, Scope
from spendgate.errors import StoreError

if TYPE_CHECKING:
    from spendgate.metering.interface import Quote


class Standing:
    """`budgets` and `balances` line up: scopes first, then named budgets, their pinned copies, and ledgers' asserts."""

    def __init__(self, scope: Scope, quote: "Quote", shared: dict[str, Shared], now: float) -> None:
        chain = scope.chain
        self.accounts: list[Account] = list(chain)  # Those that this process keeps.
        self.budgets: list[object] = list(chain)
        self.balances = [each.balance for each in chain]
        self.checks: list[PolicyCheck] = []
        self.journals: tuple[str, ...] = ()
        self.periods: tuple[tuple[str, int], ...] = ()
        self.holds_tool_calls = False  # A cap on tool calls outlives this process, so each needs a durable hold.
        self.step = scope.step
        self._shared = shared
        if scope.shared:
            self._add_named(scope)
        for each in chain:
            if each.journal_id:
                self.journals += (each.journal_id,)
                self.holds_tool_calls |= each.caps[3] is not None or each.policy is not None
            for name in each.pinned:
                self.accounts.append(account := _pinned(each, name, shared, now))
                self._add(account, account.balance)
            if each.policy:
                self.checks.append(check := PolicyCheck(each, each.policy, quote, now))
                self._add(each, check.balance)

    def hold(self, amount: Amount) -> None:
        """Show a new hold to the tickets that follow in this round. The store learns of it when the round commits."""
        for name, _ in self.periods:
            (_, caps, spent, held, resets), period, parent = self._shared[name]
            self._shared[name] = Shared(Balance(name, caps, spent, held.plus(amount), resets), period, parent)

    def _add_named(self, scope: Scope) -> None:
        named = lineage(self._shared, scope.shared)
        for balance, period, _ in named:
            self._add(balance.name, balance)
            self.periods += ((balance.name, period.start),)
            self.holds_tool_calls |= balance.caps[3] is not None
        if not scope.counts_steps:  # A token's scope has no history of its own.
            self.step = named[0].balance.spent.model_calls + named[0].balance.held.model_calls + 1

    def _add(self, budget: object, balance: Balance) -> None:
        self.budgets.append(budget)
        self.balances.append(balance)


def lineage(shared: dict[str, Shared], names: Iterable[str]) -> list[Shared]:
    """These named budgets, each followed by its ancestors."""
    found: dict[str, Shared] = {}
    for first in names:
        name: str | None = first
        while name is not None and name not in found:
            if name not in shared:
                raise StoreError(f"there is no budget named {name!r}; `spendgate budget set NAME` creates one")
            found[name], name = shared[name], shared[name].parent
    return list(found.values())


def _pinned(scope: Scope, name: str, shared: dict[str, Shared], now: float) -> Account:
    account, period = scope.pinned[name]
    if now >= period.end:
        period = shared[name].period
        account = Account(account.name, account.caps, resets=period.resets)
        scope.pinned[name] = account, period
    return account
