"""The rows that a run adds to the table of calls: their text, their digest and the totals that follow from them."""

import re
from collections.abc import Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal, localcontext
from functools import cached_property

from spendgate.budgets.amounts import usd_text
from spendgate.budgets.records import Entry, Line, Rates
from spendgate.ledger import seal, template
from spendgate.ledger.book import Book, split_lines
from spendgate.ledger.cells import (
    AMOUNT_COLUMNS,
    CALL_COLUMNS,
    COUNT_COLUMNS,
    FORMAT_1_COLUMNS,
    RATE_COLUMNS,
    TOKEN_COLUMNS,
    one_line,
)
from spendgate.ledger.overview import lay_out
from spendgate.ledger.rows import Layout, Row
from spendgate.vmark import Edit, Evaluation, Fault
from spendgate.vmark.names import dependencies, reduced
from spendgate.vmark.values import ARITHMETIC

CHUNK_BYTES = 2**16

_CENT = Decimal("0.01")


class CallTable:
    """A ledger `is_plain` if it has only the template's columns and rules. Each `Cost` is then the line's own, and
    every total is a sum, so its rows are added without evaluating any formula.
    """

    def __init__(self, book: Book) -> None:
        self._book = book
        read = [name for name, column in book.sheet.columns.items() if column.is_read]
        self.layout = Layout(book.inputs, read, one_row=_depends_on_rows(book))
        rules = {(s.sheet, seal.spelling(s.source)) for s in book.document.statements if s.kind != "param"}
        standard = {(sheet, seal.spelling(rule)) for sheet, rule in template.standard_rules()}
        has_units = any(any(book.decoration(header)) for header in book.sheet.columns)
        has_our_columns = tuple(book.table.headers) in (CALL_COLUMNS, FORMAT_1_COLUMNS)
        self._totals = _PlainTotals.of(book) if has_our_columns and rules <= standard and not has_units else None
        self.is_plain = self._totals is not None
        self.row_count = len(book.table)
        self._opening_hash = seal.RowHash(book.sheet)
        self._opening_hash.add(seal.input_rows(book.sheet))
        self.row_hash = self._opening_hash.copy()
        self._overview = book.overview()
        self._chunks: list[bytes] = []
        self._taken_bytes = 0

    def flaws(self) -> list[str]:
        """Why its formulas cannot take the rows of a run: that of a call, or of a rejected one, which has no tokens."""
        lines = (Line("model", Rates._make([10**9] * 4), tokens, 0, 0, tokens) for tokens in (1000, 0))
        after = self._with_rows([Entry(1, 0.0, "label", (line,)) for line in lines])
        return self._book.flaws(after) + [
            one_line(f"with the rows that a run may add, {statement.id} cannot be evaluated: {value.cause}")
            for statement, result in after.results.items()
            for value in (result[-2:] if isinstance(result, list) else [result])
            if isinstance(value, Fault)
        ]

    def trial(self, entries: Sequence[Entry]) -> Evaluation:
        """With each worst case as one row, and room for the further rows that it may take to round up."""
        further_rows = sum(self.layout.most_rows(entry) - 1 for entry in entries)
        return self._with_rows([*entries, *[self._round_up] * further_rows] if further_rows else entries)

    def _with_rows(self, entries: Sequence[Entry]) -> Evaluation:
        rows = [*([self._totals.as_row()] if self._totals else []), *map(self.layout.worst_case, entries)]
        return self._book.tally.trial(list(map(self._inputs, rows)))

    @cached_property
    def _round_up(self) -> Entry:
        """A row of one token that costs at least one step of the Cost rule's rounding."""
        for power in range(12):
            entry = Entry(1, 0.0, "", (Line("model", Rates(input=10**power * 1_000_000), 1),), model_calls=0)
            if self._with_rows([entry]).columns.get("calls.Cost", [0])[-1] != 0:
                break
        return entry

    def extend(self, rows: Sequence[Row]) -> None:
        """Append rows that `layout` made."""
        self.row_count += len(rows)
        if self._totals:
            self._write([[row[header] for header in self._book.table.headers] for row in rows])
            self._totals.add(rows)
        else:
            self._book.tally.extend(list(map(self._inputs, rows)))

    def parts(self) -> tuple[list[Edit], list[bytes]]:
        """The edits to the opening's own text, and the lines of the new rows. It brings `row_hash` up to date."""
        if self._totals:
            return self._totals.edits() + self._overview.edits(), self._chunks
        edits, lines = self._book.updates()
        if not self._book.tally.is_incremental:  # A new row may have changed the computed cells of earlier ones.
            self._chunks, self._taken_bytes, self.row_hash = [], 0, self._opening_hash.copy()
            self._overview = self._book.overview()
        self._write(split_lines(lines[self._taken_bytes :]))
        self._taken_bytes = len(lines)
        return edits + self._overview.edits(), self._chunks

    def _inputs(self, row: Row) -> Row:
        return {header: row[header] for header in self._book.inputs if header in row}

    def _write(self, rows: list[list[str]]) -> None:
        self.row_hash.add([row[index] for index in self.row_hash.columns] for row in rows)
        self._overview.add(rows)
        text = lay_out(self._book.document, self._book.table, rows)
        if self._chunks and len(self._chunks[-1]) < CHUNK_BYTES:
            text = self._chunks.pop() + text
        self._chunks.append(text)


class _PlainTotals:
    """The template's totals, as the opening's own plus the sums of the new rows."""

    def __init__(self, book: Book, anchors: list[tuple[str, int, int, str]]) -> None:
        self._opening, self._anchors = book.evaluation.scalars, anchors
        self._counts, self._nano_usd = dict.fromkeys(COUNT_COLUMNS, 0), 0
        starts = {start for _, start, _, _ in anchors}
        self._repairs = [edit for edit in book.updates()[0] if edit[0] not in starts]

    @classmethod
    def of(cls, book: Book) -> "_PlainTotals | None":
        """None unless each total has a value, and each of their anchors is a bold number in prose."""
        document, anchors = book.document, []
        if not all(rule.id in book.evaluation.scalars for rule in book.sheet.of_kind("scalar")):
            return None
        for anchor in document.anchors:
            if anchor.sheet != "calls":
                continue
            node, scalar = anchor.before, book.sheet.scalars.get(anchor.name)
            if not (node and node.kind == "bold" and scalar and scalar.kind == "scalar") or anchor.rule:
                return None
            number = re.fullmatch(rb"-?(\$?)[0-9.]+", document.data[node.start : node.end])
            if not number or any(table.start <= node.start < table.end for table, _ in document.tabled):
                return None
            anchors.append((anchor.name, node.start, node.end, number[1].decode()))
        return cls(book, anchors)

    def add(self, rows: Sequence[Row]) -> None:
        for header in COUNT_COLUMNS:
            self._counts[header] += sum(int(row[header]) for row in rows)
        self._nano_usd += sum(int(row["Cost"].replace(".", "")) for row in rows)  # Each has nine decimals.

    def as_row(self) -> Row:
        """One row with the counts of all the new ones, and their cost as its fee."""
        counts = {header: str(count) for header, count in self._counts.items()}
        return {"Step": "0", **counts, **dict.fromkeys(RATE_COLUMNS, "0"), "Fee": usd_text(self._nano_usd)}

    def edits(self) -> list[Edit]:
        """What brings the anchors up to date, and whatever was stale in the opening."""
        usd, counts = Decimal(f"{self._nano_usd}e-9"), self._counts
        changes: dict[str, Decimal | int] = {
            "spent": usd,
            "remaining": usd.copy_negate(),
            "tokens": sum(counts[header] for header in TOKEN_COLUMNS),
            "model_calls": counts["ModelCalls"],
            "tool_calls": counts["ToolCalls"],
        }
        with localcontext(ARITHMETIC):
            totals = {name: self._at_opening(name) + change for name, change in changes.items()}
            totals["spent_to_cent"] = totals["spent"].quantize(_CENT, ROUND_CEILING)
            totals["left_to_cent"] = totals["remaining"].quantize(_CENT, ROUND_FLOOR)
        return self._repairs + [
            (start, end, f"{'-' * (totals[name] < 0)}{unit}{totals[name].copy_abs():f}".encode())
            for name, start, end, unit in self._anchors
        ]

    def _at_opening(self, name: str) -> Decimal:
        value = self._opening.get(f"calls.{name}")
        return value if isinstance(value, Decimal) else Decimal(0)


def _depends_on_rows(book: Book) -> bool:
    """Whether an assert, such as `COUNT(Step) <= 50`, could hold for a call as one row and fail for it as several."""
    amounts = {book.sheet.columns.get(header) for header in AMOUNT_COLUMNS}
    asserted = {statement for statement in book.document.statements if statement.kind == "assert"}
    for statement in reversed(book.document.order):
        if statement in asserted:
            asserted.update(dependencies(statement))
    for node in (node for statement in asserted for node in statement.nodes):
        column = (argument := reduced(node)) and argument.target
        if column and column.sheet == "calls" and not (node.value in ("SUM", "MAX") and column in amounts):
            return True
    return False
