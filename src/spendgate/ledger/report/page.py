"""The report as one web page that loads nothing and runs no script."""

from datetime import UTC, tzinfo
from functools import cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from spendgate.budgets.amounts import Limit, exact_money, money
from spendgate.ledger import wording
from spendgate.ledger.report import chart
from spendgate.ledger.report.overall import SpendReport
from spendgate.ledger.report.summary import Summary, ranked, share, shown
from spendgate.ledger.rows import notes
from spendgate.ledger.verdict import LedgerVerdict, Standing

CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


class Figure(NamedTuple):
    name: str
    value: str
    detail: str = ""
    tone: str = ""


@cache
def templates(*packages: str) -> Environment:
    """The templates here, and those in the folder `templates` of each of `packages`. All of them escape."""
    loader = ChoiceLoader([PackageLoader(package) for package in (*packages, "spendgate.ledger.report")])
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        money=money,
        exact_money=exact_money,
        shown=shown,
        count="{:,}".format,
        local_time=chart.local_time,
        percent=_percent,
    )
    environment.globals.update(
        wording=wording, ranked=ranked, notes=notes, policy=CONTENT_SECURITY_POLICY, grid=(chart.WIDTH, chart.HEIGHT)
    )
    return environment


def as_page(report: SpendReport) -> str:
    verdict, summary, zone = report.only, report.summary, _zone(report)
    spent = summary.total.nano_usd
    if verdict:
        figures = [Figure("Spent", headline_money(spent), _spent_detail(verdict)), _limit_figure(verdict)]
        at_most = verdict.at_most_nano
        plot = chart.chart(summary, _dollar_cap(verdict), at_most - verdict.spent.nano_usd if at_most else 0, zone)
    else:
        doubt = "" if report.standing < Standing.OPEN else "by their rows; see each verdict"
        figures = [Figure("Spent", headline_money(spent), doubt), Figure("Ledgers", f"{len(report.verdicts):,}")]
        plot = chart.chart(summary, None, 0, zone)
    template = templates().get_template("report.html")
    return template.render(report=report, figures=figures + work_figures(summary), chart=plot, zone=zone)


def work_figures(summary: Summary) -> list[Figure]:
    work = f"{summary.total.tokens:,} tokens, {summary.tool_calls:,} tool calls"
    cached = f"{summary.cache_read_tokens:,} tokens read, {summary.cache_write_tokens:,} written"
    return [
        Figure("Model calls", f"{summary.total.calls:,}", work),
        Figure("Cache savings", headline_money(summary.cache_saved_nano), cached),
    ]


def headline_money(nano: int) -> str:
    return money(nano, 2 if abs(nano) >= 100 * 10**9 else 4)


def _percent(part: int, whole: int) -> str:
    """For the width of a bar."""
    return f"{min(max(share(part, whole), 0), 1) if whole else bool(part):.1%}"


def _zone(report: SpendReport) -> tzinfo:
    """That of the budget which the ledgers were exported from, if they all have the same."""
    names = {v.runs[-1].facts.timezone if v.runs and v.runs[-1].facts else "" for v in report.verdicts}
    try:
        return ZoneInfo(min(names)) if len(names) == 1 and min(names) else UTC
    except (ZoneInfoNotFoundError, ValueError, OSError):
        return UTC


def _spent_detail(verdict: LedgerVerdict) -> str:
    if verdict.standing is Standing.UNVERIFIED:
        return "by rows that do not verify"
    if (most := verdict.at_most_nano) != verdict.spent.nano_usd:
        return "so far" if most is None else f"so far, and at most {headline_money(most)}"
    if verdict.marked.assumed_nano:
        return f"{money(verdict.marked.assumed_nano)} of it is assumed"
    cap = _dollar_cap(verdict)
    return f"{share(verdict.spent.nano_usd, cap):.1%} of the cap" if cap else ""


def _dollar_cap(verdict: LedgerVerdict) -> int | None:
    """The cap to draw spend against. Room under one that did not bind, or does not verify, would mislead."""
    binds = verdict.tightest is Limit.USD and not verdict.is_bound_elsewhere
    return verdict.caps.nano_usd if binds and verdict.standing is not Standing.UNVERIFIED else None


def _limit_figure(verdict: LedgerVerdict) -> Figure:
    """The limit that bound, or that is nearest to binding."""
    limit = verdict.tightest
    if verdict.standing is Standing.UNVERIFIED:
        return Figure("Left", "Not known", "the ledger does not verify", "bad")
    if limit is None:
        return _other_bound(verdict) or Figure("Cap", "None", "no limit on dollars, tokens or calls")
    cap = verdict.caps[limit] or 0
    text = headline_money if limit is Limit.USD else "{:,}".format
    of_cap = f"of {exact_money(cap)}" if limit is Limit.USD else f"of {cap:,} {wording.UNITS[limit]}"
    left = cap - verdict.spent[limit]
    if left < 0:
        return Figure("Over the cap", text(-left), f"the cap {of_cap}", "bad")
    if other := _other_bound(verdict):
        return other
    if verdict.at_most_nano is None:
        return Figure("Left", "Not known", "a run never closed", "warn")
    unrecorded = sum(run.unrecorded[limit] for run in verdict.runs if run.unrecorded)
    if verdict.runs and verdict.runs[-1].was_stopped:
        of_cap += ", which stopped the run"
    return Figure("Left, at least" if unrecorded else "Left", text(max(left - unrecorded, 0)), of_cap)


def _other_bound(verdict: LedgerVerdict) -> Figure | None:
    if not (verdict.is_bound_elsewhere and (facts := verdict.runs[-1].facts)):
        return None
    if facts.expired:
        return Figure("Stopped by", "Deadline", "", "warn")
    if not (facts.refusals and facts.bound):
        return Figure("Stopped by", "Upstream", "a limit of the spendgate gateway there", "warn")
    if facts.bound.budget:
        return Figure("Stopped by", "A budget", shown(facts.bound.budget), "warn")
    return Figure("Stopped by", "A refusal", shown(wording.bound_text(facts.bound)), "warn")
