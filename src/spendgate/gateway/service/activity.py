"""What a budget's calls add up to in its current period, from the store's totals and not call by call."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from spendgate.budgets.amounts import Amount
from spendgate.budgets.records import Entry
from spendgate.budgets.store.database import decoding
from spendgate.budgets.store.history import BudgetHistory
from spendgate.budgets.store.summary import partial_totals
from spendgate.budgets.store.transaction import CHARGED_TO, SLOT_S, decode_entry
from spendgate.ledger.report.summary import TOP, Group, Summary

_TAGS = msgspec.json.Decoder(dict[str, str])
# Calls are drawn one by one while both of these cover the period, and then by the quarter of an hour.
_CALLS_DRAWN = 500
_SLOTS_READ = TOP


def _groups() -> defaultdict[str, Group]:
    return defaultdict(Group)


@dataclass
class Activity:
    summary: Summary = field(default_factory=Summary)  # Its total, its models, and what the chart needs.
    by_token: defaultdict[str, Group] = field(default_factory=_groups)
    by_tag: defaultdict[str, defaultdict[str, Group]] = field(default_factory=lambda: defaultdict(_groups))
    assumed_nano: int = 0
    credited_nano: int = 0
    latest: list[Entry] = field(default_factory=list)  # Newest first.


def read_activity(history: BudgetHistory) -> Activity:
    activity, store, name = Activity(), history.store, history.name
    span = history.period.start, history.period.end
    dead = history.within(history.dead)
    with decoding(store.database, name):
        for rows in partial_totals(store, name, ("kind", "model", "token", "tags"), *span):
            for kind, model, token, tags, *amount in rows:
                _add(activity, kind, model, token, _TAGS.decode(tags), Amount._make(amount))
        for charge in dead:
            _add(activity, "assumed", charge.entry.lines[0].model, charge.entry.token, charge.entry.tags, charge.amount)
        slots = sorted(row for rows in partial_totals(store, name, ("slot",), *span) for row in map(tuple, rows))
        calls = _latest_calls(history, [slot for slot, *_ in slots])
    for values in activity.by_tag.values():
        _add_untagged(values, activity)
    activity.latest = sorted([*calls[:TOP], *(each.entry for each in dead)], key=lambda entry: -entry.at)[:TOP]
    has_every_call = len(calls) < _CALLS_DRAWN and history.archived_until <= span[0] and len(slots) <= _SLOTS_READ
    points = [(entry.at, entry.amount.nano_usd) for entry in calls]
    if slots and not has_every_call:
        points = [(slots[0][0], 0), *((min(slot + SLOT_S, history.now), nano_usd) for slot, nano_usd, *_ in slots)]
    for at, nano_usd in sorted([*points, *((each.entry.at, each.amount.nano_usd) for each in dead)]):
        activity.summary.times.append(at)
        activity.summary.costs.append(nano_usd)
    return activity


def _add(activity: Activity, kind: str, model: str, token: str, tags: Mapping[str, str], amount: Amount) -> None:
    """A credit lowers the total, and is in no group."""
    groups = [activity.summary.total]
    if kind == "credit":
        activity.credited_nano -= amount.nano_usd
    else:
        groups += [activity.summary.by_model[model], activity.by_token[token]]
        groups += [activity.by_tag[key][value] for key, value in tags.items()]
    for group in groups:
        group.nano_usd += amount.nano_usd
        group.calls += amount.model_calls
        group.tokens += amount.tokens
    if kind == "assumed":
        activity.assumed_nano += amount.nano_usd


def _add_untagged(values: dict[str, Group], activity: Activity) -> None:
    total, tagged = activity.summary.total, values.values()
    nano_usd = total.nano_usd + activity.credited_nano - sum(group.nano_usd for group in tagged)
    calls = total.calls - sum(group.calls for group in tagged)
    if nano_usd or calls:
        values[""] = Group(nano_usd, calls, total.tokens - sum(group.tokens for group in tagged))


def _latest_calls(history: BudgetHistory, slots: list[int]) -> list[Entry]:
    """Newest first. Only slots in which this budget made a call are read, as the others may hold many of others'."""
    calls: list[Entry] = []
    for slot in slots[: -_SLOTS_READ - 1 : -1]:
        _, rows = history.store.read(
            f"SELECT entry FROM calls WHERE at >= ? AND at < ? AND {CHARGED_TO} ORDER BY at DESC LIMIT ?",
            (slot, slot + SLOT_S, f" {history.name} ", _CALLS_DRAWN - len(calls)),
        )
        calls += [decode_entry(text) for (text,) in rows]
        if len(calls) >= _CALLS_DRAWN:
            break
    return calls
