"""The report for a terminal."""

from spendgate.budgets.amounts import money
from spendgate.ledger import wording
from spendgate.ledger.report.overall import SpendReport
from spendgate.ledger.report.summary import Summary, cache_sentence, ranked, share, shown
from spendgate.ledger.rows import notes
from spendgate.ledger.verdict import LedgerVerdict


def as_text(report: SpendReport) -> str:
    summary, total = report.summary, report.summary.total
    totals = [
        *([] if report.only else [f"{report.title}: spent {money(total.nano_usd)}; {report.headline}"]),
        f"{total.calls:,} model calls, {summary.tool_calls:,} tool calls, {total.tokens:,} tokens",
        cache_sentence(summary),
    ]
    return "\n\n".join([*map(_verdict, report.verdicts), "\n".join(totals), *_breakdown(summary)])


def _verdict(verdict: LedgerVerdict) -> str:
    return "\n".join([f"{shown(verdict.name)}: {wording.headline(verdict)}", *wording.aligned(wording.record(verdict))])


def _breakdown(summary: Summary) -> list[str]:
    if not summary.dearest:
        return []
    tables, total = [], summary.total.nano_usd
    for noun, groups, unnamed in (("Model", summary.by_model, "(no model)"), ("Step", summary.by_step, "(no label)")):
        rows = [
            (name, f"{g.calls:,}", f"{g.tokens:,}", money(g.nano_usd), f"{share(g.nano_usd, total):.0%}")
            for name, g in ranked(groups, unnamed)
        ]
        tables.append(_table([(noun, "Calls", "Tokens", "Cost", "Share"), *rows]))
    calls = [
        (
            shown(", ".join(filter(None, [f"step {entry.step}", entry.label, entry.lines[0].model, *notes(entry)]))),
            f"{entry.amount.tokens:,}",
            money(entry.amount.nano_usd),
        )
        for entry in summary.dearest
    ]
    return [*tables, _table([("Dearest calls", "Tokens", "Cost"), *calls])]


def _table(rows: list[tuple[str, ...]]) -> str:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows)
