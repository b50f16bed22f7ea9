"""The report as a short summary for a pull request or a CI job."""

import re
from collections.abc import Iterable, Sequence

from spendgate.budgets.amounts import money
from spendgate.ledger import wording
from spendgate.ledger.cells import escape
from spendgate.ledger.overview import table_row
from spendgate.ledger.report.overall import SpendReport
from spendgate.ledger.report.summary import ranked, share, shown
from spendgate.ledger.verdict import LedgerVerdict, Standing

MAX_LEDGERS = 30  # Keeps the summary within what GitHub takes for a comment.
MAX_DETAILED = 10

_SIGNS = {"good": "✅", "warn": "⚠️", "bad": "❌"}


def as_markdown(report: SpendReport) -> str:
    total = report.summary.total.nano_usd
    worst = "" if report.only else f"{sum(v.standing is report.standing for v in report.verdicts):,} of "
    blocks = [f"### {_label(report.standing)}: {worst}{_text(report.title)}"]
    if report.only:
        blocks += [_text(wording.sentence(report.headline)), _details(report.only)]
    else:
        listed = report.verdicts[:MAX_LEDGERS]
        rows = (
            [_text(shown(v.name)), _label(v.standing) + wording.caveat(v), wording.spent_text(v.spent, v.caps)]
            for v in listed
        )
        blocks += [f"Spent **{money(total)}** in all. {wording.sentence(report.headline)}"]
        blocks += [_table(["Ledger", "Verdict", "Spent"], 3, rows)]
        if more := len(report.verdicts) - len(listed):
            blocks.append(f"{more:,} more ledgers are not listed; none stands worse than the last one above.")
        for verdict in [verdict for verdict in listed if verdict.standing is not Standing.HELD][:MAX_DETAILED]:
            blocks += [f"**{_text(shown(verdict.name))}**: {_text(wording.headline(verdict))}.", _details(verdict)]
    if report.summary.dearest:
        models = (
            [_text(name), f"{group.calls:,}", money(group.nano_usd), f"{share(group.nano_usd, total):.0%}"]
            for name, group in ranked(report.summary.by_model, "(no model)")
        )
        blocks.append(_table(["Model", "Calls", "Cost", "Share"], 1, models))
    return "\n\n".join(blocks)


def _label(standing: Standing) -> str:
    return f"{_SIGNS[standing.tone]} {wording.LABELS[standing]}"


def _details(verdict: LedgerVerdict) -> str:
    return "\n".join(f"- **{word[0].upper()}{word[1:]}:** {_text(text)}" for word, text in wording.record(verdict))


def _table(headers: list[str], text_columns: int, rows: Iterable[Sequence[str]]) -> str:
    rule = [":--" if index < text_columns else "--:" for index in range(len(headers))]
    return "\n".join(map(table_row, [headers, rule, *rows]))


def _text(text: str) -> str:
    """As a ledger's cells are escaped, and so that GitHub makes no mention, reference, emoji or formula of it."""
    return re.sub(r"@|(?<!&)#|:(?=[a-z+-])|\$(?![0-9])", r"\g<0><!---->", escape(text))
