"""What `run` says when it closes: the verdict on its ledger, what only the live run knows, and how to go on."""

import os
import shlex
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from spendgate.budgets.amounts import UNLIMITED, Limit, Limits, dollars, limit_flag, suggested_cap, usd_text
from spendgate.errors import LedgerError, SpendgateError
from spendgate.ledger import wording
from spendgate.ledger.book import Book
from spendgate.ledger.facts import BindingLimit, RunFacts
from spendgate.ledger.verdict import JudgedRun, LedgerVerdict, Standing, judge
from spendgate.vmark.findings import printable


class RunOutcome(NamedTuple):
    """A run that has closed, as far as its ledger does not say."""

    path: str
    data: bytes  # The ledger as last rendered.
    stop: SpendgateError | None = None  # Its breach, its expiry or its last refusal.
    last_failure: SpendgateError | None = None  # Of the calls that could not be sent.
    close_failure: SpendgateError | None = None  # Why it could not be closed.
    asked: Limits = UNLIMITED  # By its flags.
    flags: Collection[str] = ()  # Which of "config" and "store" it was given.
    notes: Sequence[str] = ()


def receipt(outcome: RunOutcome) -> str:
    relative = os.path.relpath(outcome.path)
    path = shlex.quote(
        outcome.path if relative.startswith("..") else f"./{relative}" if relative[0] == "-" else relative
    )
    try:
        verdict = judge(Book(outcome.data, relative))
    except LedgerError as error:
        return _laid_out(f"the ledger does not verify: {error}", [("ledger", path)])
    headline, rows = wording.headline(verdict), wording.statements(verdict, last_run_only=True)
    if outcome.close_failure or outcome.stop:
        rows.insert(0, ("verdict", headline))
        headline = outcome.stop.message if outcome.stop else "the run could not be closed"
    rows += [("note", note) for note in _live_notes(outcome, verdict)]
    rows += [("note" if code in ("NOTE", "WARN") else code, text) for code, text in wording.finding_lines(verdict)]
    rows.append(("ledger", path))
    if outcome.close_failure:
        failed = f"{outcome.close_failure}. The file may lack some of this; the next run on this ledger settles it"
        return _laid_out(headline, [*rows, ("FAILED", failed)])
    rows += [("seal", wording.seal_text(verdict)), ("verify", f"spendgate check {path}")]
    for word, lines in (("go on", _how_to_go_on(outcome, verdict, path)), ("tip", _stop_at_tip(verdict))):
        rows += [(word if not index else "", line) for index, line in enumerate(lines)]
    return _laid_out(headline, rows)


def _laid_out(headline: str, rows: list[tuple[str, str]]) -> str:
    return "\n".join([printable(headline), *wording.aligned(rows)])


def _live_notes(outcome: RunOutcome, verdict: LedgerVerdict) -> Iterator[str]:
    if outcome.last_failure:
        yield f"the last call that could not be sent: {outcome.last_failure.message}"
    yield from outcome.notes
    for run in verdict.runs[-1:]:
        if not run.spent.model_calls and verdict.standing is not Standing.UNMETERED and not run.was_refused:
            yield "no model call was metered"
        if run.marked.unpriced:
            yield "--price MODEL=IN,OUT gives a model a price"
        for limit, wanted, in_force in zip(Limit, outcome.asked.caps, run.limits.caps, strict=True):
            if wanted is not None and in_force is not None and in_force < wanted:
                yield f"the ledger's {limit.setting} of {limit.text(in_force)} applied, as a flag can only lower it"


def _how_to_go_on(outcome: RunOutcome, verdict: LedgerVerdict, path: str) -> list[str]:
    """A command stands alone on its line, so that it can be pasted."""
    if not verdict.runs:
        return []
    run = verdict.runs[-1]
    facts, again = run.facts or RunFacts(), f"run again with --ledger {path}"
    bound = facts.bound if facts.refusals else None
    if run.breaches:
        return ["this ledger records a breach and fails its check; start a new one"]
    if facts.expired:
        return [again]
    if outcome.stop and outcome.stop.code == "unmeterable":
        return [f"do as the refusal says, then {again}"]
    if not bound and run.marked.cut:
        capped = (limit for limit in (Limit.USD, Limit.TOKENS) if run.limits.caps[limit])
        cutting = max(capped, key=lambda limit: run.total[limit] / (run.limits.caps[limit] or 1), default=None)
        if cutting is None:
            return [f"raise the shared budget with `spendgate budget set`, then {again}"]
        bound = BindingLimit(limit=cutting.setting)
    if not bound:
        return [f"ask the owner of the gateway upstream for more, then {again}"] if run.was_stopped else []
    limit = next((limit for limit in Limit if limit.setting == bound.limit), None)
    if limit is None:
        remedies = {
            "ledger": "this ledger is full; start a new one",
            "removed": f"set that budget again with `spendgate budget set`, then {again}",
            "assert": f"the ledger's own asserts allow no more; raise a `param` that they read, then {again}",
            "stop_at_usd": f"{again} and a higher --stop-at-usd",
        }
        return [remedies.get(bound.limit, again)]
    if bound.budget:
        return _raise_named(bound, limit, again, outcome)
    return _raise_own(verdict, run, bound, limit, path, outcome)


def _raise_named(bound: BindingLimit, limit: Limit, again: str, outcome: RunOutcome) -> list[str]:
    cap = bound.cap or 0
    flag = limit_flag(limit, suggested_cap(limit, cap, cap + (bound.needed or 0) - (bound.left or 0)))
    store = " with the same --store" if "store" in outcome.flags else ""
    reset = f", or wait for its reset at {bound.resets}" if bound.resets else ""
    return [
        f"spendgate budget set {shlex.quote(bound.budget)} {flag}",
        f"raises that budget{store}{reset}; then {again}",
    ]


def _raise_own(
    verdict: LedgerVerdict, run: JudgedRun, bound: BindingLimit, limit: Limit, path: str, outcome: RunOutcome
) -> list[str]:
    """A flag can only lower the ledger's cap, so whichever of the two is too low must rise, or both."""
    cap, own_cap = run.limits.caps[limit] or 0, verdict.document_caps[limit]
    least = max(run.total[limit] + (bound.needed or 0), cap + 1)
    new_cap = suggested_cap(limit, cap, least)
    if own_cap is not None and own_cap >= least:
        new_cap = min(new_cap, own_cap)
    asked, again = outcome.asked.caps[limit], f"run again with --ledger {path}"
    if asked is not None and asked < new_cap:
        again += f" {limit_flag(limit, new_cap)}"
        again += ", and no lower limit in its --config" if "config" in outcome.flags else ""
    if own_cap is None or own_cap >= new_cap:
        return [again]
    return [f"spendgate raise {path} {limit_flag(limit, new_cap)}", f"then {again}"]


def _stop_at_tip(verdict: LedgerVerdict) -> list[str]:
    """Money that could not be used, because each call must fit at its worst case."""
    run = verdict.runs[-1] if verdict.runs else None
    if not (run and run.facts and (cap := run.limits.caps.nano_usd)):
        return []
    facts, left = run.facts, cap - run.total.nano_usd
    bound = facts.bound if facts.refusals and facts.bound and not facts.bound.budget else None
    if bound and bound.limit == Limit.USD.setting and bound.needed and left * 4 > cap:
        cause = f"{dollars(left)} of the cap was left unspent at the refusal, as a call must fit at its worst case"
    elif facts.waited_calls:
        cause = "calls waited, as those in flight hold their worst case"
    else:
        return []
    target = facts.stop_at_nano or cap
    most = suggested_cap(Limit.USD, cap, target + (bound.needed or 0 if bound else 0))
    return [
        f"{cause}. On a new ledger, this uses a whole {dollars(target)} and never bills past {dollars(most)}:",
        f"--stop-at-usd {_digits(Limit.USD, target)} {limit_flag(Limit.USD, most)}",
    ]


def _digits(limit: Limit, quantity: int) -> str:
    return usd_text(quantity).removesuffix(".00") if limit is Limit.USD else str(quantity)
