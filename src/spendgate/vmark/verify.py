"""`check` and `fmt`: every finding of a document, and the repair of the stale ones."""

from collections import Counter

from spendgate.vmark.anchors import Drift, anchor_edits, review_anchors
from spendgate.vmark.cells import StaleCell, cell_edits, review_cells, table_of
from spendgate.vmark.document import Document
from spendgate.vmark.edits import apply_edits
from spendgate.vmark.evaluation import Evaluation
from spendgate.vmark.findings import Finding, Speller, counted
from spendgate.vmark.names import reduced

_CLASSES = (
    "STALE",
    "COVERAGE SHEET TYPE UNSUPPORTED",
    "DATE UNIT NOTE UNDEF DUP VECTOR",
    "CYCLE ASSERT SEAL",
    "ANCHOR",
    "WARN",
    "PRECISION",
)
_RANKS = {code: rank for rank, codes in enumerate(_CLASSES) for code in codes.split()}


def in_report_order(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: _RANKS[finding.code])


def check(evaluation: Evaluation) -> list[Finding]:
    """Every finding, in the order of the report."""
    cells, cell_findings = review_cells(evaluation)
    drifts, anchor_findings = review_anchors(evaluation)
    findings = [
        *_stale(evaluation, cells, [drift for drift in drifts if drift.is_stale]),
        *evaluation.document.findings,
        *cell_findings,
        *evaluation.findings,
        *_assertions(evaluation),
        *anchor_findings,
    ]
    return in_report_order(findings + _unused(evaluation.document, findings))


class Repair:
    """What `fmt` makes of a document: the new `data`, and how many `cells`, `anchors` and `dates` it rewrote."""

    def __init__(self, document: Document, dates: int) -> None:
        evaluation = Evaluation(document)
        cells, anchors = review_cells(evaluation)[0], anchor_edits(evaluation)
        self.cells, self.anchors, self.dates = len(cells), len(anchors), dates
        self.data = apply_edits(document.data, cell_edits(document, cells) + anchors)


def fix_dates(document: Document) -> tuple[bytes, int]:
    """The document with every input date that has only one reading in ISO form, and how many those were."""
    fixes: dict[tuple[str, str], dict[object, str]] = {}
    for found in Evaluation(document).findings:
        if "isoFix" in found.details:
            fixes.setdefault((found.sheet, found.name), {})[found.details["raw"]] = str(found.details["isoFix"])
    cells = []
    for (sheet, name), dates in fixes.items():
        column = document.sheets[sheet].columns[name]
        texts = table_of(document, sheet).texts(column.index)
        cells += [StaleCell(column, row, text, dates[text]) for row, text in enumerate(texts) if text in dates]
    return apply_edits(document.data, cell_edits(document, cells)), len(cells)


def _stale(evaluation: Evaluation, cells: list[StaleCell], drifts: list[Drift]) -> list[Finding]:
    document = evaluation.document
    rows: dict[tuple[str, int], list[Finding]] = {}
    for cell in cells:
        column, sheet = cell.column, cell.column.sheet
        details = {"stored": cell.stored, "computed": cell.computed, "formula": column.rule and column.rule.text}
        found = Finding("STALE", "", sheet, column.name, evaluation.label(sheet, cell.row), **details)
        rows.setdefault((sheet, cell.row), []).append(found)
    findings = [found for row in rows.values() for found in row]
    turn = {statement: index for index, statement in enumerate(document.order)}
    for drift in sorted(drifts, key=lambda drift: turn[drift.scalar]):
        scalar, column_read = drift.scalar, reduced(drift.scalar.expr)
        if not column_read or column_read.target.sheet == scalar.sheet:
            details = {"stored": drift.stored, "computed": drift.edit[2].decode()}
            details |= {"formula": scalar.text} if column_read else {}
            findings.append(Finding("STALE", "", scalar.sheet, scalar.name, None, **details))
    sheets = {sheet: index for index, sheet in enumerate(dict.fromkeys(s.sheet for s in document.order))}
    findings.sort(key=lambda found: sheets[found.sheet])
    stale = {drift.scalar.id for drift in drifts}
    if count := sum(anchor.id in stale for anchor in document.anchors):
        findings.append(Finding("STALE", suppressedCount=count))
    return findings


def _assertions(evaluation: Evaluation) -> list[Finding]:
    findings = []
    lost: Counter[str] = Counter()
    # An assert that failed by itself has a finding of its own, which is worded as its cause.
    own = {(found.sheet, found.message) for found in evaluation.findings if not found.name}
    for assertion in evaluation.assertions:
        if assertion.holds is False:
            details = {"source": assertion.source, "substituted": assertion.substituted}
            findings.append(Finding("ASSERT", "", assertion.sheet, "", None, **details))
        elif not (assertion.holds or assertion.statement.fault or (assertion.sheet, assertion.cause) in own):
            lost[assertion.sheet] += 1
    for sheet, count in lost.items():
        message = f"{counted(count, 'assertion')} not verified (upstream errors)"
        findings.append(Finding("NOTE", message, sheet, suppressedCount=count))
    return findings


def _unused(document: Document, others: list[Finding]) -> list[Finding]:
    excused = {(found.sheet, found.name) for found in others} | {(a.sheet, a.name) for a in document.anchors}
    names = (node.value.rpartition(".")[2] for s in document.order for node in s.nodes if node.op == "name")
    read, speller = set(names), Speller()
    findings = []
    for statement in document.unread:
        if (statement.sheet, statement.name) not in excused and not statement.fault:
            closest = speller.closest(statement.name, (name for name in read if name != statement.name))
            hint = {"suggestion": closest} if closest else {}
            findings.append(Finding("WARN", "defined and never read", statement.sheet, statement.name, None, **hint))
    return findings
