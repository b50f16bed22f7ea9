"""`spendgate check`: verify a ledger, or any document in the VisiMark format."""

import argparse

from spendgate.budgets.amounts import usd_text
from spendgate.cli._documents import Json, document_parser, failure, read_document, run, total
from spendgate.errors import SpendgateError
from spendgate.ledger import seal, wording
from spendgate.ledger.book import Book
from spendgate.ledger.marker import read_marker
from spendgate.ledger.verdict import LedgerVerdict, judge
from spendgate.vmark import Document, Evaluation, Finding, check, report
from spendgate.vmark.verify import in_report_order


def main(argv: list[str]) -> int:
    parser = document_parser(
        "check",
        "Recompute every figure of each file, verify its asserts and seals, and give the verdict on a ledger.\n"
        "Exit 1 if anything is wrong.",
        "spendgate check ledger.md",
    )
    parser.add_argument("files", metavar="FILE", nargs="+")
    parser.add_argument("--seal", metavar="DIGEST", help="also require this seal, from a run's receipt")
    return run(parser, argv, _check)


def _check(args: argparse.Namespace) -> tuple[int, Json]:
    entries: list[Json] = []
    summaries = []
    for path in args.files:
        try:
            findings, verdict = _review(read_document(path), path, args.seal)
        except SpendgateError as error:
            entries.append({"path": path, "error": failure(error)})
            continue
        summaries.append(report.summary(findings))
        entry: Json = {"path": path, "findings": [report.as_json(f, path) for f in findings], "summary": summaries[-1]}
        entries.append(entry | ({"verdict": _verdict_json(verdict)} if verdict else {}))
        if not args.json:
            print(report.as_text(findings, path, _verdict_lines(verdict) if verdict else ()))
    summary = total(summaries)
    code = 2 if len(summaries) < len(entries) else int(summary["problems"] > 0)
    return code, {"files": entries, "summary": {"files": len(entries), **summary}}


def _review(document: Document, path: str, digest: str | None) -> tuple[list[Finding], LedgerVerdict | None]:
    """Only a ledger has a verdict."""
    calls = document.sheets.get("calls")
    if calls and "Cost" in calls.columns and not read_marker(document).objection:
        verdict = judge(Book(document, path), digest)
        return verdict.findings, verdict
    return in_report_order(check(Evaluation(document)) + seal.findings(document, digest)), None


def _verdict_lines(verdict: LedgerVerdict) -> list[str]:
    rows = [("verdict", wording.headline(verdict)), *wording.statements(verdict), ("seal", wording.seal_text(verdict))]
    return [*wording.aligned(rows), ""]


def _verdict_json(verdict: LedgerVerdict) -> Json:
    def usd(nano: int | None) -> str | None:
        return None if nano is None else usd_text(nano)

    return {
        "standing": verdict.standing.name.lower(),
        "headline": wording.headline(verdict),
        "seal": verdict.seal or None,
        "spent_usd": usd(verdict.spent.nano_usd),
        "assumed_usd": usd(verdict.marked.assumed_nano),
        "at_most_usd": usd(verdict.at_most_nano),
        "cap_usd": usd(verdict.caps.nano_usd),
        "statements": wording.statements(verdict),
    }
