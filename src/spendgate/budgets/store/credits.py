"""Giving money back to a named budget, as a new entry."""

import os

from spendgate.budgets.amounts import Amount, dollars
from spendgate.budgets.periods import FOREVER
from spendgate.budgets.records import Entry, Line
from spendgate.budgets.store.admin import require_budget
from spendgate.budgets.store.balances import AMOUNT
from spendgate.budgets.store.transaction import CHARGED_TO, Charge, Posting, Transaction, decode_entry
from spendgate.errors import UsageError

CREDIT = "(credit)"  # What stands in a credit's entry in place of a model.
MAX_REASON_CHARS = 150


def credit_budget(transaction: Transaction, name: str, nano_usd: int, why: str, by: str) -> list[str]:
    """Lower the current period's spend, and return the budgets that this was done for, nearest first.

    A credit never makes room beyond a cap. So it is at most what the budget has spent in its period, and an ancestor
    gets it only if the budget has spent that much under it in the ancestor's own period.
    """
    require_budget(transaction, name)
    if not 0 < len(why.strip()) <= MAX_REASON_CHARS or not why.isprintable():
        raise UsageError(f"a credit needs its reason, in one line of at most {MAX_REASON_CHARS} characters")
    _book_dead_holds(transaction, name)
    line = transaction.lineages([name])
    spent = line[name].balance.spent.nano_usd
    if not 0 < nano_usd <= spent:
        when = "" if line[name].period == FOREVER else " in its current period"
        raise UsageError(
            f"a credit must be above $0 and at most the {dollars(spent)} that {name!r} has spent{when}; "
            "to give it more room, raise its --max-usd"
        )
    credited, ancestor = [name], line[name].parent
    while ancestor is not None:
        above = line[ancestor]
        if nano_usd <= min(above.balance.spent.nano_usd, _spent_under(transaction, name, ancestor, above.period.start)):
            credited.append(ancestor)
        ancestor = above.parent
    entry = Entry(0, transaction.now, f"{why.strip()} ({by})", (Line(CREDIT, fee_nano=-nano_usd),), model_calls=0)
    transaction.record([Charge(f"credit-{os.urandom(12).hex()}", credited, entry, entry.amount)])
    transaction.add_spend({(each, line[each].period.start): entry.amount for each in credited})
    return credited


def _book_dead_holds(transaction: Transaction, name: str) -> None:
    """Make these charges final. A process that only slept could otherwise give back what a credit already has."""
    holds = transaction.database.execute(
        f"""SELECT call_id, period, entry, {AMOUNT} FROM holds
        WHERE budget = ? AND owner NOT IN (SELECT id FROM owners WHERE lease_end > ?)""",
        (name, transaction.now),
    )
    transaction.settle(
        [
            Posting(call_id, decode_entry(entry), Amount._make(amount), (), ((name, period),))
            for call_id, period, entry, *amount in holds
        ]
    )


def _spent_under(transaction: Transaction, name: str, ancestor: str, start: int) -> int:
    """What has been charged to both since `start`."""
    ((nano_usd,),) = transaction.database.execute(
        f"SELECT SUM(nano_usd) FROM summary WHERE slot >= ? AND {CHARGED_TO} AND {CHARGED_TO}",
        (start, f" {name} ", f" {ancestor} "),
    )
    return int(nano_usd or 0)
