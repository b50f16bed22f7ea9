"""The words of a refusal: which budget and limit, what is left, and what was needed."""

from collections.abc import Sequence

from spendgate.budgets.admission import NoRoom
from spendgate.budgets.amounts import Amount, Limit, dollars, to_usd
from spendgate.budgets.records import Entry
from spendgate.errors import BudgetExceeded, SpendgateError, Unmeterable
from spendgate.gate.budget import Budget


class UnknownToken(SpendgateError):
    code = "unknown_token"

    def __init__(self) -> None:
        super().__init__("spendgate does not know this token; it may have expired or been revoked")


def exhausted(no_room: NoRoom, step: int, note: str = "") -> BudgetExceeded:
    balance, limit, needed, reason = no_room
    details: dict[str, object] = {"budget": balance.name, "limit": limit.setting, "step": step}
    if reason:
        return Unmeterable(f"refused at step {step}: {reason}", details)

    cap, spent, held = balance.caps[limit] or 0, balance.spent[limit], balance.held[limit]
    amounts = {"cap": cap, "spent": spent, "held": held, "left": balance.unused[limit] or 0, "needed": needed}
    details |= {name: to_usd(n) if limit is Limit.USD else n for name, n in amounts.items()}
    shown = {name: limit.text(n) for name, n in amounts.items()}
    in_flight = f", {shown['held']} held by calls in flight" if held else ""
    message = (
        f"budget exhausted at step {step}: {balance.name!r} has {shown['left']} left of "
        f"{limit.setting} {shown['cap']} ({shown['spent']} spent{in_flight}), "
        f"and this call needs {shown['needed']}"
    )
    if note and limit in (Limit.USD, Limit.TOKENS):
        message += f" ({note})"
    if balance.resets:
        details["resets"] = balance.resets
        message += f"; it resets at {balance.resets}"
    return BudgetExceeded(message, details)


def stop_reached(budget: Budget, step: int) -> BudgetExceeded:
    stop, spent = budget.stop_at_nano or 0, budget.spent.nano_usd
    return BudgetExceeded(
        f"budget exhausted at step {step}: {budget.name!r} has spent {dollars(spent)}, "
        f"and starts no call past stop_at_usd {dollars(stop)}",
        {"budget": budget.name, "limit": "stop_at_usd", "step": step, "cap": to_usd(stop), "spent": to_usd(spent)},
    )


def removed(budget: str, step: int) -> BudgetExceeded:
    return BudgetExceeded(
        f"refused at step {step}: the budget {budget!r} has been removed; `spendgate budget set` restores it",
        {"budget": budget, "limit": "removed", "step": step},
    )


def model_not_allowed(budget: str, model: str, allowed: Sequence[str], step: int) -> BudgetExceeded:
    return BudgetExceeded(
        f"refused at step {step}: the budget {budget!r} does not allow the model {model[:100]!r}; "
        f"it allows {', '.join(allowed) or 'none'}",
        {"budget": budget, "limit": "models", "step": step},
    )


def against_policy(budget: str, objection: str, step: int) -> BudgetExceeded:
    return BudgetExceeded(
        f"budget exhausted at step {step}: the ledger of {budget!r} does not allow this call's worst case: {objection}",
        {"budget": budget, "limit": "assert", "step": step},
    )


def breached(budget: str, entry: Entry, held: Amount) -> BudgetExceeded:
    amount = entry.amount
    billed = f"billed {dollars(amount.nano_usd)} and {amount.tokens} tokens for"
    if entry.state == "assumed":
        billed = "went past the output limit of"
    return BudgetExceeded(
        f"budget exhausted at step {entry.step}: the provider {billed} a call held at {dollars(held.nano_usd)} and "
        f"{held.tokens} tokens, so {budget!r} makes no more calls",
        {"budget": budget, "limit": "breach", "step": entry.step},
    )
