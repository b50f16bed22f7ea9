"""Raising the limits of a live run, or of a ledger that no run has open."""

import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from spendgate.budgets.amounts import UNLIMITED, Limit, Limits, dollars
from spendgate.errors import LedgerError, UsageError
from spendgate.gate.budget import Budget
from spendgate.gate.gate import GATE
from spendgate.ledger import files
from spendgate.ledger.caps import raised
from spendgate.ledger.facts import LimitRaise
from spendgate.ledger.run import RunLedger, raise_closed
from spendgate.runs.recovery import recover
from spendgate.runs.run import Run

if TYPE_CHECKING:
    from spendgate.budgets.store.store import Store


class RaiseRequest(msgspec.Struct):
    limits: Limits  # Those to raise.
    stop_at_nano: int | None
    who: str
    code: str = ""


def raise_run(run: Run, request: RaiseRequest) -> list[str]:
    """Returns the changes in words. An error changes nothing."""
    budget, now = run.budget, time.time()
    assert run.writer
    limits, raises = raised(budget.limits, request.limits, request.who, now)
    stop_at, stop_raises = _raised_stop(budget, limits, request, now)
    GATE.refresh(budget)
    if raises or stop_raises:
        run.set_facts(stop_at_nano=stop_at)
        run.writer.raise_limits(request.limits, request.who, now, stop_raises)
    with GATE.lock:
        budget.stop_at_nano = stop_at
        seen = [change for each in budget.chain for change in _pin_again(each, budget)]
    GATE.set_limits(budget, limits)
    return [*map(_in_words, [*raises, *stop_raises]), *seen]


def raise_ledger(path: str, request: RaiseRequest, store: "Callable[[], Store]") -> list[str]:
    """The same for a closed ledger. One that a dead run left open is recovered first."""
    if request.stop_at_nano is not None:
        raise UsageError(f"a ledger keeps no stop; give the next run on {path} its own --stop-at-usd")
    if request.limits == UNLIMITED:
        raise UsageError(f"say what to raise, as in `spendgate raise {path} --max-usd 5`")
    with files.writing(path) as place:
        if (opening := files.read(place)) is None:
            raise LedgerError(f"cannot read {path}: no such file")
        name, now, notes = os.path.basename(place), time.time(), []
        ledger = RunLedger(opening, UNLIMITED, run_id="", started=now, name=name, to_spend=False)
        _, raises = raised(ledger.limits, request.limits, request.who, now)
        if ledger.unclosed:
            notes.append(recover(place, store))
            opening = files.read(place) or b""
        files.replace(place, [raise_closed(opening, request.limits, request.who, now, name=name)])
    return [*notes, *map(_in_words, raises)]


def _raised_stop(
    budget: Budget, limits: Limits, request: RaiseRequest, now: float
) -> tuple[int | None, list[LimitRaise]]:
    """Unless it is given, the stop rises by as much as the cap, or the run could not go on."""
    old, new, cap = budget.stop_at_nano, request.stop_at_nano, limits.caps.nano_usd
    if old is None:
        if new is not None:
            raise UsageError("there is no stop_at_usd to raise: this run has none")
        return None, []
    if new is None:
        new = old + (cap or 0) - (budget.caps.nano_usd or 0)
    if new < old:
        raise UsageError(f"stop_at_usd is {dollars(old)} already, and `raise` cannot lower it to {dollars(new)}")
    if cap is not None and new > cap:
        raise UsageError(f"a stop of {dollars(new)} is above the cap of {dollars(cap)}; raise --max-usd with it")
    change = LimitRaise(setting="stop_at_usd", old=dollars(old), new=dollars(new), who=request.who[:100], at=now)
    return new, [change] * (new != old)


def _pin_again(copy: Budget, run: Budget) -> list[str]:
    """Let a run's copy of a named budget take that budget's present caps and spend."""
    name = copy.stored.balance.name if copy.stored and not copy.is_named else None
    named = next((each for each in run.chain if each.is_named and each.name == name and each.stored), None)
    if named is None:
        return []
    changed = [(limit, cap) for limit, cap in zip(Limit, named.caps, strict=True) if cap != copy.caps[limit]]
    copy.caps, copy.spent, copy.stored, copy.resets = named.caps, named.spent, named.stored, named.resets
    return [f"{limit.setting} of {name!r} is {'none' if cap is None else limit.text(cap)}" for limit, cap in changed]


def _in_words(change: LimitRaise) -> str:
    return f"{change.setting} raised from {change.old} to {change.new}"
