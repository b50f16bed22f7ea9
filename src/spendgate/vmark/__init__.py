"""Formulas in Markdown, in the VisiMark format.

    document = parse(data)                    # .sheets["calls"].table / .columns / .statements, .anchors, .findings
    evaluation = Evaluation(document)         # .scalars["calls.spent"], .columns, .assertions, .holds
    check(evaluation)                         # every Finding
    tally = Tally(document, "calls")
    tally.trial([{"InputTok": "900"}]).holds  # nothing changes
    tally.extend([{"InputTok": "850"}])
    tally.render()                            # the new bytes; or tally.edits() and apply_edits

No result depends on the caller's decimal context.
"""

from spendgate.vmark.anchors import anchor_edits
from spendgate.vmark.document import MAX_BYTES, Anchor, Column, Document, Sheet
from spendgate.vmark.edits import Edit, apply_edits
from spendgate.vmark.evaluation import Assertion, Evaluation
from spendgate.vmark.findings import DocumentError, Finding
from spendgate.vmark.names import link
from spendgate.vmark.syntax import Expr, Statement
from spendgate.vmark.table import Table, cell_text
from spendgate.vmark.tally import Row, Tally
from spendgate.vmark.values import Fault, Value, canonical, read_number, written
from spendgate.vmark.verify import Repair, check, fix_dates

__all__ = [
    "MAX_BYTES",
    "Anchor",
    "Assertion",
    "Column",
    "Document",
    "DocumentError",
    "Edit",
    "Evaluation",
    "Expr",
    "Fault",
    "Finding",
    "Repair",
    "Row",
    "Sheet",
    "Statement",
    "Table",
    "Tally",
    "Value",
    "anchor_edits",
    "apply_edits",
    "canonical",
    "cell_text",
    "check",
    "parse",
    "read_number",
    "repair",
    "written",
]


def parse(data: bytes) -> Document:
    """Raises `DocumentError` only for bytes that are not UTF-8 or pass a limit. All else becomes a finding."""
    document = Document(data)
    link(document)
    return document


def repair(document: Document, *, dates: bool = False) -> Repair:
    """Rewrite the stale cells and anchors; with `dates`, first the input dates that have only one reading."""
    data, count = fix_dates(document) if dates else (document.data, 0)
    return Repair(parse(data) if count else document, count)
