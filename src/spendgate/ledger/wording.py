"""A verdict in words. The receipt, `check`, `report` and the pages all lay out these same sentences."""

from collections.abc import Iterable, Iterator, Sequence

from spendgate.budgets.amounts import Amount, Caps, Limit, dollars
from spendgate.ledger.cells import one_line
from spendgate.ledger.facts import BindingLimit, RunFacts
from spendgate.ledger.rows import time_text
from spendgate.ledger.verdict import JudgedRun, LedgerVerdict, MarkedCalls, Standing
from spendgate.vmark import report
from spendgate.vmark.findings import counted, printable

LABELS = {
    Standing.HELD: "Within limits",
    Standing.NOTED: "Within limits, with notes",
    Standing.STOPPED: "Stopped by a limit",
    Standing.UNMETERED: "Nothing metered",
    Standing.OPEN: "Not closed",
    Standing.OVER: "Over a limit",
    Standing.UNVERIFIED: "Does not verify",
}
UNITS = {Limit.TOKENS: "tokens", Limit.MODEL_CALLS: "model calls", Limit.TOOL_CALLS: "tool calls"}
MAX_FINDINGS = 10

_LAYERS = {"base_url": "base URLs", "proxy": "the proxy", "fence": "the fence", "client": "instrumented clients"}
_NAMES_SHOWN = 8
_OTHER_LIMITS = {
    "assert": "an assert of the ledger",
    "breach": "a breach: a provider billed more than was held",
    "ledger": "the size of the ledger",
    "deadline": "the deadline",
    "unmeterable": "a call whose cost could not be bounded",
}


def headline(verdict: LedgerVerdict) -> str:
    """One sentence, without its capital or full stop."""
    last = verdict.runs[-1] if verdict.runs else None
    facts = (last and last.facts) or RunFacts()
    match verdict.standing:
        case Standing.UNVERIFIED:
            is_seal = any(found.code == "SEAL" for found in verdict.findings)
            cause = "its seal is broken or missing" if is_seal else "a figure is wrong or cannot be worked out"
            return f"the ledger does not verify: {cause}, so its totals cannot be trusted"
        case Standing.OVER:
            return _over(verdict)
        case Standing.OPEN:
            most = verdict.at_most_nano
            bound = "its last calls may be missing" if most is None else f"up to {dollars(most)} may have been spent"
            return f"a run is still going or never closed, so {bound}"
        case Standing.STOPPED:
            return f"no limit was passed, and one stopped the run: {_interference(last)}"
        case Standing.UNMETERED if facts.failures or facts.distrusting_hosts:
            return "no model call could be sent"
        case Standing.UNMETERED if "fence" in facts.layers and not facts.other_hosts:
            return "NO MODEL CALL WAS METERED: the program sent none to a known model host"
        case Standing.UNMETERED if last and not last.is_export:
            return "NO MODEL CALL WAS METERED. If the program made any, they went around the cap"
        case Standing.UNMETERED:
            return "no call is recorded"
    if not last:
        return "the recorded rows are within the limits, but no run has sealed them"
    notes = "; see the notes" if verdict.standing is Standing.NOTED else ""
    if last.is_export:
        return f"the budget's calls of this period are within its limits{notes}"
    subject = "the run stayed within its" if len(verdict.runs) == 1 else "each run stayed within its"
    return f"{subject} limits{caveat(verdict)}{notes}"


def caveat(verdict: LedgerVerdict) -> str:
    """What must follow "within limits" if a call could have gone around the cap."""
    if verdict.standing > Standing.NOTED or not verdict.runs or verdict.runs[-1].is_export:
        return ""
    went_elsewhere = any(run.facts and run.facts.other_hosts for run in verdict.runs)
    return "" if "fence" in _layers(verdict.runs) and not went_elsewhere else ", as far as its calls were metered"


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def aligned(rows: Iterable[tuple[str, str]]) -> list[str]:
    """For a terminal."""
    return [f"  {word:7} {printable(text)}" for word, text in rows]


def _over(verdict: LedgerVerdict) -> str:
    totals = [(run.total, run.limits.caps, run.passed) for run in reversed(verdict.runs)]
    for spent, caps, limits in [*totals, (verdict.spent, verdict.document_caps, list(Limit))]:
        for limit in limits:
            if (cap := caps[limit]) is not None and spent[limit] > cap:
                return f"the total of {limit.text(spent[limit])} is over the {limit.setting} of {limit.text(cap)}"
    if any(run.breaches for run in verdict.runs):
        return "the ledger records a breach: a provider billed more than was held"
    return "an assert of the ledger is false"


def _interference(run: JudgedRun | None) -> str:
    facts, cut = (run and run.facts) or RunFacts(), run.marked.cut if run else 0
    refused, cut = facts.refusals + facts.upstream_refused, cut + facts.upstream_cut
    parts = [
        refused and f"{counted(refused, 'call')} refused",
        cut and f"{cut} {'reply' if cut == 1 else 'replies'} cut short",
        facts.expired and "the deadline passed",
    ]
    return ", ".join(part for part in parts if part)


def spent_text(spent: Amount, caps: Caps) -> str:
    parts = [dollars(spent.nano_usd) + ("" if caps.nano_usd is None else f" of {dollars(caps.nano_usd)}")]
    parts += [f"{spent[limit]:,} of {caps[limit]:,} {unit}" for limit, unit in UNITS.items() if caps[limit] is not None]
    return ", ".join(parts)


def statements(verdict: LedgerVerdict, *, last_run_only: bool = False) -> list[tuple[str, str]]:
    """What there is to know besides the headline, the findings and the seal: a word, and a line of plain text."""
    runs = verdict.runs[-1:] if last_run_only else verdict.runs
    marked = runs[0].marked if last_run_only and runs else verdict.marked
    sent = runs[0].spent.model_calls if last_run_only and runs else verdict.spent.model_calls
    raises = [each for run in runs for each in run.raises] if last_run_only else verdict.raises
    facts = [run.facts for run in runs if run.facts]
    lines = [("spent", spent_text(verdict.spent, verdict.caps))]
    if verdict.caps != verdict.document_caps and not last_run_only:
        lines.append(("caps", f"those are the last run's; the ledger's are now {_caps(verdict.document_caps)}"))
    if verdict.marked.assumed or verdict.marked.assumed_nano:
        lines.append(("assumed", _assumed(verdict.marked, verdict.spent)))
    has_all_facts = bool(runs) and all(run.facts and not run.is_export for run in runs)
    lines.append(("calls", _calls(sent, marked, facts, has_all_facts=has_all_facts)))
    if marked.unpriced:
        lines.append(("note", f"{counted(marked.unpriced, 'call')} had no price, and count as $0"))
    if runs and runs[-1].facts:
        lines += _limit_lines(runs[-1], runs[-1].facts)
    elif runs:
        lines.append(("note", "the last run is of format 1, which does not record whether a limit stopped it"))
    lines += [("raised", f"{r.setting} from {r.old} to {r.new}, by {r.who} at {time_text(r.at)} UTC") for r in raises]
    lines += _coverage(runs, facts)
    return [(word, one_line(text)) for word, text in lines]


def record(verdict: LedgerVerdict) -> list[tuple[str, str]]:
    """All that a report says of one ledger under its headline."""
    problems = report.summary(verdict.findings)["problems"]
    outcome = f"FAILS, with {counted(problems, 'problem')}" if problems else "passes"
    return [*statements(verdict), ("seal", seal_text(verdict)), ("check", outcome), *finding_lines(verdict)]


def seal_text(verdict: LedgerVerdict) -> str:
    if any(found.code == "SEAL" for found in verdict.findings):
        return "BROKEN"
    return verdict.seal or "none: no run has sealed this ledger"


def finding_lines(verdict: LedgerVerdict) -> list[tuple[str, str]]:
    """The findings of `check`, problems first, each as its code and one line. A long list is cut short."""
    findings = sorted(verdict.findings, key=lambda found: not found.is_problem)
    lines = [(found.code, report.as_line(found)) for found in findings[:MAX_FINDINGS]]
    if more := len(findings) - len(lines):
        lines.append(("more", f"{more:,} further findings, which `spendgate check` lists"))
    return [(code, one_line(text)) for code, text in lines]


def bound_text(bound: BindingLimit) -> str:
    limit = next((limit for limit in Limit if limit.setting == bound.limit), None)
    if bound.limit == "removed":
        return f"the budget {bound.budget!r}, which was removed"
    text = _OTHER_LIMITS.get(bound.limit, bound.limit or _OTHER_LIMITS["unmeterable"])
    if bound.cap is not None:
        text += f" {(limit or Limit.USD).text(bound.cap)}"
    if bound.budget:
        text += f" of the budget {bound.budget!r}"
    if limit is not None and bound.left is not None and bound.needed is not None:
        text += f": {limit.text(bound.left)} was left, and the call needed {limit.text(bound.needed)}"
    return text + (bound.resets and f"; it resets at {bound.resets}")


def _caps(caps: Caps) -> str:
    named = [f"{limit.setting} {limit.text(cap)}" for limit, cap in zip(Limit, caps, strict=True) if cap is not None]
    return ", ".join(named) or "none"


def _assumed(marked: MarkedCalls, spent: Amount) -> str:
    reported = dollars(spent.nano_usd - marked.assumed_nano)
    return f"{dollars(marked.assumed_nano)} was charged in full for want of usage, and {reported} as reported"


def _calls(sent: int, marked: MarkedCalls, facts: Sequence[RunFacts], *, has_all_facts: bool) -> str:
    refused = sum(each.refusals for each in facts)
    others = {
        "cut short": marked.cut,
        "charged in full for want of usage": marked.assumed,
        "could not be sent": sum(each.failures for each in facts),
        "refused upstream": sum(each.upstream_refused for each in facts),
        "cut short upstream": sum(each.upstream_cut for each in facts),
    }
    refusals = f"{refused} refused" if has_all_facts else f"at least {refused} refused" if refused else ""
    parts = [f"{sent} sent", f"{marked.lowered} lowered", refusals or "refusals not recorded"]
    return ", ".join(parts + [f"{count} {what}" for what, count in others.items() if count])


def _limit_lines(run: JudgedRun, facts: RunFacts) -> Iterator[tuple[str, str]]:
    if facts.expired:
        yield "bound", f"the deadline{f' of {run.limits.deadline}' if run.limits.deadline else ''}"
    if facts.bound and facts.refusals:
        yield "bound", bound_text(facts.bound)
    if facts.upstream_refused or facts.upstream_cut:
        yield "bound", "a limit of the spendgate gateway upstream"
    if facts.stop_at_nano is not None:
        yield "stop at", f"no call was to start once {dollars(facts.stop_at_nano)} was spent"
    if facts.waited_calls:
        yield (
            "waited",
            f"{counted(facts.waited_calls, 'call')} waited for room under a cap, {facts.waited_s:,.1f} s in all",
        )


def _layers(runs: Sequence[JudgedRun]) -> set[str]:
    """Those that were on in every one of the runs."""
    return {layer for layer in _LAYERS if runs and all(run.facts and layer in run.facts.layers for run in runs)}


def _coverage(runs: Sequence[JudgedRun], facts: Sequence[RunFacts]) -> Iterator[tuple[str, str]]:
    layers = _layers(runs)
    text = ", ".join(name for layer, name in _LAYERS.items() if layer in layers)
    if text and "fence" not in layers:
        because = next((f" ({each.no_fence_because})" for each in reversed(facts) if each.no_fence_because), "")
        text += (
            f"; without the fence{because}, a call that avoids {'these' if len(layers) > 1 else 'them'} is not metered"
        )
    if text or any(each.layers for each in facts) or len(facts) < len(runs):
        yield "covered", text or "not recorded for every run; only calls that reached spendgate are counted"
    if hosts := [host for each in facts for host in each.other_hosts]:
        yield "hosts", f"also contacted, and not metered: {_names(hosts, sum(each.more_hosts for each in facts))}"
    if refused := [host for each in facts for host in each.refused_hosts]:
        yield "hosts", f"refused by --only-host: {_names(refused)}"
    if wary := [host for each in facts for host in each.distrusting_hosts]:
        cause = f"a client rejected the run's certificate for {_names(wary)}, or needed HTTP/2, so it sent nothing"
        yield "hosts", f"{cause}; have it use HTTP/1.1 and trust the file that SSL_CERT_FILE names inside the run"
    if own := [name for each in facts for name in each.own_credentials]:
        yield "keys", f"the agent held the {_names(own)} credential itself; it was forwarded as it came, and metered"


def _names(names: Sequence[str], unnamed: int = 0) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct[_NAMES_SHOWN:]) + unnamed
    return ", ".join(distinct[:_NAMES_SHOWN]) + (f" and {more:,} more" if more else "")
