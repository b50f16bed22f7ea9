"""A named budget's period as a sealed ledger."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice
from typing import NamedTuple

from spendgate.bookkeeping.changes import amount_text, moment_text
from spendgate.budgets.amounts import NOTHING, Amount, Caps, Limit, Limits, to_usd
from spendgate.budgets.records import SUMMED, Entry, Line, Rates, State
from spendgate.budgets.store.history import BudgetHistory
from spendgate.budgets.value import replace
from spendgate.ledger.facts import RunFacts
from spendgate.ledger.marker import EXPORT_PREFIX
from spendgate.ledger.run import RunLedger

MAX_LISTED_CALLS = 200_000  # Well within what `check` and `report` read.

_HOUR_S = 3600


class ExportedPeriod(NamedTuple):
    ledger: list[bytes]
    notes: list[str]
    faults: list[str]  # Why it will not pass `check`.


class _Alike(NamedTuple):
    """What the calls in a summed row have in common."""

    model: str
    rates: Rates
    provider: str
    state: State
    breach: bool
    unpriced: bool


def export(history: BudgetHistory) -> ExportedPeriod:
    """Calls that have not settled stand in it at their whole hold. Too many to list are summed by the hour."""
    result = ExportedPeriod([], [], [])
    rest = history.entries(with_in_flight=True)
    entries = list(islice(rest, MAX_LISTED_CALLS + 1))
    if len(entries) > MAX_LISTED_CALLS or not _render(history, entries, result):
        entries = list(_summed(chain(entries, rest)))
        result = ExportedPeriod([], [], [])
        result.notes.append(
            "there are too many calls for a ledger to list, so each row sums an hour's calls at one price; "
            f"`spendgate spend {history.name} --by call` lists them"
        )
        if not _render(history, entries, result):
            result.faults.append(
                f"with {len(entries):,} rows it is too large to read; a shorter --per gives smaller ones"
            )
    if history.archived_until > history.period.start:
        result.notes.append(f"calls before {moment_text(history.archived_until)} are archived, and stand as totals")
    if held := history.held:
        result.notes.append(f"calls still in flight stand at their whole hold: {len(held)}")
    return result


def _render(history: BudgetHistory, entries: list[Entry], result: ExportedPeriod) -> bool:
    """Fill in the result, and say whether the ledger is small enough to be read."""
    spent, breaches = NOTHING, 0
    for entry in entries:
        spent, breaches = spent.plus(entry.amount), breaches + entry.breach * max(entry.model_calls, 1)
    caps = Caps._make(_cap(history, limit, spent[limit], result) for limit in Limit)
    if breaches:
        result.faults.append(f"a provider billed past the hold of {breaches} of its calls; their rows say `breach`")
    max_usd = None if caps.nano_usd is None else to_usd(caps.nano_usd)
    created = history.changes[0].at if history.changes else history.now
    ledger = RunLedger(
        None,
        Limits(max_usd, caps.tokens, caps.model_calls, caps.tool_calls),
        run_id=EXPORT_PREFIX + history.name,
        started=history.period.start or min([created, *(entry.at for entry in entries[:1])]),
        name=history.name,
    )
    ledger.facts = RunFacts(timezone=history.settings.timezone)
    for entry in entries:
        ledger.add(entry)
    ledger.end("closed")
    result.ledger.extend(ledger.render())
    return ledger.is_readable


def _summed(entries: Iterable[Entry]) -> Iterator[Entry]:
    """The same totals, to the nano-dollar. What rounding each call up has added goes into the row's fee."""
    step = 0
    for hour, in_hour in groupby(entries, lambda entry: entry.at // _HOUR_S * _HOUR_S):
        sums: dict[_Alike, tuple[Amount, list[int]]] = {}
        for entry in in_hour:
            calls = entry.model_calls, entry.tool_calls
            for line in entry.lines:
                alike = _Alike(line.model, line.rates, entry.provider, entry.state, entry.breach, entry.unpriced)
                amount, counts = sums.get(alike) or (NOTHING, [0] * len(line.counts))
                counts = [total + count for total, count in zip(counts, line.counts, strict=True)]
                sums[alike], calls = (amount.plus(Amount(line.nano_usd, 0, *calls)), counts), (0, 0)
        for alike, (amount, counts) in sums.items():
            line = Line(alike.model, alike.rates, *counts)
            step += max(amount.model_calls, 1)
            yield Entry(
                step,
                hour,
                SUMMED,
                (replace(line, fee_nano=amount.nano_usd - line.nano_usd),),
                alike.state,
                amount.model_calls,
                amount.tool_calls,
                breach=alike.breach,
                unpriced=alike.unpriced,
                provider=alike.provider,
            )


def _cap(history: BudgetHistory, limit: Limit, spent: int, result: ExportedPeriod) -> int | None:
    """The period's last cap or, if that was lowered below what had been spent, the one under which it was spent."""
    caps = [each[limit] for each in _caps_in_force(history)]
    fitting = [cap for cap in caps if cap is None or spent <= cap]
    name, last, total = limit.setting, amount_text(limit, caps[-1]), amount_text(limit, spent)
    if not fitting:
        result.faults.append(
            f"{total} was spent, above every {name} that the budget had in this period (the last is {last}); "
            "a breach, or a change of --per or --timezone that joined periods, can do that"
        )
        return caps[-1]
    if fitting[-1] != caps[-1]:
        result.notes.append(
            f"{name} was lowered to {last} after {total} had been spent, "
            f"so the ledger states the earlier one: {amount_text(limit, fitting[-1])}"
        )
    return fitting[-1]


def _caps_in_force(history: BudgetHistory) -> list[Caps]:
    forms = [(change.at, change.settings.caps) for change in history.changes if change.settings]
    at_start = [caps for at, caps in forms if at < history.period.start][-1:]
    during = [caps for at, caps in forms if history.period.start <= at < history.period.end]
    return at_start + during or [forms[0][1] if forms else history.settings.caps]
