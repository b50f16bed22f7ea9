"""What an alert says: a JSON object with a `text` for people, and the same facts as fields for programs."""

import html
import os
from decimal import Decimal

import msgspec

from spendgate.budgets.amounts import Limit, to_usd
from spendgate.errors import SpendgateError
from spendgate.gate.budget import Budget, Left


def body(event: str, text: str, **fields: object) -> str:
    """Slack reads `<…>` as a link or a mention and `*…*` as a style, so the text is escaped and styles are off."""
    text = html.escape(f"spendgate: {text}", quote=False)
    alert = {"text": text, "mrkdwn": False, "id": os.urandom(8).hex(), "event": event, **fields}
    return msgspec.json.encode(alert).decode()


def threshold_reached(budget: Budget, used: Left, percent: int) -> str:
    """`used` is one of the budget's own limits. What is left may be less, under one of its ancestors."""
    limit = used.limit
    left = budget.left(limit) or used
    text = (
        f"{_title(budget)} has reached {percent}% of {limit.setting}: "
        f"{limit.text(used.spent)} of {limit.text(used.cap)} is spent, and {limit.text(left.amount)} is left"
    )
    text += f" under {left.budget!r}" if left.budget != budget.name else ""
    text += f". It resets at {used.resets}." if used.resets else "."
    figures = {name: _figure(limit, n) for name, n in (("cap", used.cap), ("spent", used.spent), ("left", left.amount))}
    return body("threshold", text, **_identity(budget), limit=limit.setting, percent=percent, **figures)


def first_refusal(budget: Budget, error: SpendgateError) -> str:
    figures = {name: error.details[name] for name in ("limit", "cap", "spent", "left") if name in error.details}
    return body("refused", f"{_title(budget)} has refused a call: {error.message}.", **_identity(budget), **figures)


def _title(budget: Budget) -> str:
    if budget.is_named:
        return f"the budget {budget.name!r}"
    name = "the run" if budget.name == "run" else f"{budget.name!r} of the run"
    tags = ", ".join(f"{key}={value}" for key, value in budget.tags.items())
    return " ".join(filter(None, [name, _run_id(budget), tags and f"({tags})"]))


def _identity(budget: Budget) -> dict[str, object]:
    run = {} if budget.is_named else {"run": _run_id(budget), "tags": dict(budget.tags)}
    return {"budget": budget.name, "resets": budget.resets, **run}


def _run_id(budget: Budget) -> str:
    return next((each.run_id for each in budget.chain if each.run_id), "")


def _figure(limit: Limit, quantity: int) -> Decimal | int:
    return to_usd(quantity) if limit is Limit.USD else quantity
