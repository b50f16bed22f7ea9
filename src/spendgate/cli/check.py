"""`spendgate check`: verify a ledger, or any document in the VisiMark format."""

import argparse

from spendgate.cli._documents import Json, document_parser, failure, read_document, run, total
from spendgate.errors import SpendgateError
from spendgate.ledger import seal
from spendgate.vmark import Evaluation, check, report
from spendgate.vmark.verify import in_report_order


def main(argv: list[str]) -> int:
    parser = document_parser(
        "check",
        "Recompute every figure of each file, and verify its asserts and seals. Exit 1 if anything is wrong.",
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
            document = read_document(path)
        except SpendgateError as error:
            entries.append({"path": path, "error": failure(error)})
            continue
        findings = in_report_order(check(Evaluation(document)) + seal.findings(document, args.seal))
        summaries.append(report.summary(findings))
        entries.append(
            {"path": path, "findings": [report.as_json(f, path) for f in findings], "summary": summaries[-1]}
        )
        if not args.json:
            print(report.as_text(findings, path))
    summary = total(summaries)
    code = 2 if len(summaries) < len(entries) else int(summary["problems"] > 0)
    return code, {"files": entries, "summary": {"files": len(entries), **summary}}
