"""The live page: a budget's tree and period, put into words and templates."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from spendgate.budgets.amounts import Limit, exact_money, money
from spendgate.budgets.periods import zone_named
from spendgate.budgets.store.history import BudgetHistory
from spendgate.gate.budget import Left
from spendgate.gateway.service.activity import read_activity
from spendgate.gateway.service.recent_refusals import LastRefusal
from spendgate.gateway.service.tree import BudgetView
from spendgate.ledger.report.chart import chart, local_time
from spendgate.ledger.report.page import Figure, headline_money, templates
from spendgate.ledger.report.summary import TOP, Group, ranked

REFRESH_S = 5
MAX_ROWS = 200  # Of the tree. Budgets that refuse calls are listed besides.
MAX_TAG_TABLES = 6

_NEARLY_SPENT = 0.8
_NOUNS = {Limit.USD: "", Limit.TOKENS: " tokens", Limit.MODEL_CALLS: " model calls", Limit.TOOL_CALLS: " tool calls"}


class Notice(NamedTuple):
    tone: str
    label: str
    text: str


class TreeRow(NamedTuple):
    view: BudgetView
    own: list[Left]
    inherited: list[Left]  # Ancestors' limits that bind before its own.
    refusing: Left | None  # The limit for which its calls are refused.


def render(template: str, **values: object) -> str:
    return templates("spendgate.gateway.service").get_template(template).render(script=_script(), **values)


@cache
def script_hash() -> str:
    """For the content security policy, which lets no other script run."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(_script().encode()).digest()).decode()}'"


@cache
def _script() -> str:
    return files(__package__).joinpath("templates", "live.js").read_text(encoding="utf-8")


def dashboard(
    tree: Sequence[BudgetView], history: BudgetHistory, refusals: Mapping[str, LastRefusal]
) -> dict[str, object]:
    """The values for `dashboard.html`, less those of the reader's session.

    `refusals` are those of calls under the top of the tree, by the budget that refused them.
    """
    rows, activity = [_row(view, refusals) for view in tree], read_activity(history)
    top, zone, per = rows[0], zone_named(history.settings.timezone), history.settings.per
    balance = top.view.balance
    labels = _token_labels(history, [name for name, _ in ranked(activity.by_token, "")])
    tags = sorted(activity.by_tag.items(), key=lambda pair: (pair[1].get("", Group()).nano_usd, pair[0]))
    in_flight = sorted(history.held, key=lambda entry: entry.at)
    corrections = [
        f"{money(nano)} {how}"
        for nano, how in ((activity.assumed_nano, "of it is assumed"), (activity.credited_nano, "was credited"))
        if nano
    ]
    dollars = top.view.left.get(Limit.USD)
    own_cap = (
        dollars.cap if dollars and dollars.budget == top.view.name else None
    )  # No cap is drawn that does not bind.
    shown = rows[:MAX_ROWS] + [row for row in rows[MAX_ROWS:] if row.refusing in row.own][:MAX_ROWS]
    return {
        "name": top.view.name,
        "period": {None: "All time", "day": "Today"}.get(per, f"This {per}"),
        "zone": zone,
        "updated": local_time(history.now, zone),
        "notice": _notice(rows, refusals, history),
        "figures": [
            Figure("Spent", headline_money(balance.spent.nano_usd), "; ".join(corrections)),
            _left_figure(top),
            Figure("Model calls", f"{balance.spent.model_calls:,}", f"{balance.spent.tokens:,} tokens"),
            Figure("In flight", f"{len(in_flight):,}", f"holding {money(balance.held.nano_usd)}" * bool(in_flight)),
        ],
        "rows": shown,
        "more_rows": len(rows) - len(shown),
        "chart": chart(activity.summary, own_cap, balance.held.nano_usd, zone),
        "charged_nano": activity.summary.total.nano_usd + activity.credited_nano,
        "by_model": ranked(activity.summary.by_model, "(no model)"),
        "by_token": [(labels.get(name, name), group) for name, group in ranked(activity.by_token, "(no token)")],
        "by_tag": [(key, ranked(values, "(none)")) for key, values in tags[:MAX_TAG_TABLES]],
        "more_tags": len(tags[MAX_TAG_TABLES:]),
        "in_flight": in_flight[:TOP],
        "latest": activity.latest,
        "spender": _token_labels(history, [entry.token for entry in (*in_flight[:TOP], *activity.latest)]),
        "quantity": _quantity,
        "headline_money": headline_money,
        "tone_of": _tone,
    }


def _row(view: BudgetView, refusals: Mapping[str, LastRefusal]) -> TreeRow:
    balance = view.balance
    own = [
        Left(view.name, limit, cap, balance.spent[limit], max(0, balance.held[limit]), balance.resets)
        for limit in Limit
        if (cap := balance.caps[limit]) is not None
    ]
    inherited = [left for left in view.left.values() if left.budget != view.name]
    # Tool calls come last, as model calls still pass without them.
    refusing = next((left for left in (*view.left.values(), *own) if _refuses(left, refusals)), None)
    return TreeRow(view, own, inherited, refusing)


def _refuses(left: Left, refusals: Mapping[str, LastRefusal]) -> bool:
    """Whether it is used up, or would refuse again the last call that it was asked for."""
    last = refusals.get(left.budget)
    return left.spent >= left.cap or bool(last and last.limit is left.limit and last.needed > left.amount)


def _notice(rows: Sequence[TreeRow], refusals: Mapping[str, LastRefusal], history: BudgetHistory) -> Notice:
    top = rows[0]
    if left := top.refusing:
        text = _standing(left)
        if (last := refusals.get(left.budget)) and last.limit is left.limit and left.amount:
            when = local_time(last.at, zone_named(history.settings.timezone), "%H:%M:%S")
            text += f", and a call at {when} needed {_quantity(left.limit, last.needed, noun=True)}"
        label = "Tool calls are being refused" if left.limit is Limit.TOOL_CALLS else "Calls are being refused"
        return Notice("bad", label, f"{text}. {_reset(left)}")
    if refusing := list(dict.fromkeys(row.refusing.budget for row in rows if row.refusing)):
        names = ", ".join(refusing[:3]) + (f" and {len(refusing) - 3:,} more" if len(refusing) > 3 else "")
        return Notice("warn", "Some calls are being refused", f"There is no room under {names}.")
    left = max(top.view.left.values(), key=lambda left: left.share_spent, default=None)
    if left is None:
        return Notice("warn", "No limit", "Nothing limits this budget.")
    label = "Nearly spent" if _tone(left) else "Within its limits"
    return Notice("warn" if _tone(left) else "good", label, f"{_standing(left)}. {_reset(left)}")


def _standing(left: Left) -> str:
    limit = left.limit
    cap = _quantity(limit, left.cap, exact=True, noun=True)
    if left.spent > left.cap:
        return f"{left.budget} is {_quantity(limit, left.spent - left.cap)} over its cap of {cap}"
    return f"{left.budget} has {_quantity(limit, left.amount)} left of {cap}"


def _reset(left: Left) -> str:
    return f"It resets at {left.resets}." if left.resets else "It does not reset."


def _left_figure(top: TreeRow) -> Figure:
    left = top.refusing or max(top.view.left.values(), key=lambda left: left.share_spent, default=None)
    if left is None:
        return Figure("Left", "No limit")
    value = headline_money(left.amount) if left.limit is Limit.USD else f"{left.amount:,}"
    whose = "" if left.budget == top.view.name else f", the cap of {left.budget}"
    detail = f"of {_quantity(left.limit, left.cap, exact=True, noun=True)}{whose}"
    return Figure("Left", value, detail, "bad" if top.refusing else _tone(left))


def _tone(left: Left) -> str:
    return "bad" if left.spent >= left.cap else "warn" if left.share_spent >= _NEARLY_SPENT else ""


def _quantity(limit: Limit, quantity: int, *, exact: bool = False, noun: bool = False) -> str:
    text = f"{quantity:,}" if limit is not Limit.USD else exact_money(quantity) if exact else headline_money(quantity)
    return text + _NOUNS[limit] * noun


def _token_labels(history: BudgetHistory, ids: Sequence[str]) -> dict[str, str]:
    """For these ids, each token's label, else its budget, with its id."""
    labels = {}
    for token_id in set(filter(str.isalnum, ids)):
        query = "SELECT label, budget FROM tokens WHERE digest > ? AND digest < ?"
        for label, budget in history.store.read(query, (token_id, f"{token_id}g"))[1]:
            labels[token_id] = f"{label or budget} ({token_id})"
    return labels
