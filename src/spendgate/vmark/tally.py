"""Rows added to one sheet of a document, without reading the document again."""

from collections.abc import Mapping, Sequence

from spendgate.vmark.anchors import anchor_edits
from spendgate.vmark.cells import cell_edits, decoration_of, is_writable, review_cells, table_of
from spendgate.vmark.document import Column, Document
from spendgate.vmark.edits import Edit, apply_edits
from spendgate.vmark.evaluation import Added, Evaluation
from spendgate.vmark.findings import DocumentError
from spendgate.vmark.names import dependencies, reduced
from spendgate.vmark.syntax import Statement
from spendgate.vmark.table import cell_text, is_one_cell
from spendgate.vmark.values import BARE, Decoration, Fault, read_number, written

Row = Mapping[str, str]
"""Input cells by header, as Markdown source: the caller escapes them. A missing one is blank."""


class Tally:
    """Tries and appends rows. `evaluation` is the state with all the rows appended so far.

    If `is_incremental`, a call costs only its new rows, and the `columns` of this sheet in its result may hold just
    those: they are always the last. Otherwise (a column rule depends on a total of this sheet, or NPV or IRR reads
    it) every call evaluates every row.
    """

    def __init__(self, document: Document, sheet: str, evaluation: Evaluation | None = None) -> None:
        if sheet not in document.sheets or document.sheets[sheet].table is None:
            raise DocumentError(f"the document has no table that belongs to a sheet #{sheet}")
        self.document = document
        self.sheet = document.sheets[sheet]
        self.table = table_of(document, sheet)
        self.evaluation = evaluation or Evaluation(document)
        self.is_incremental = _is_incremental(document, sheet)
        self._rules = self.sheet.of_kind("rule")
        self._texts: list[list[str]] = [[] for _ in self.table.headers]
        self._sources: list[list[str]] = []
        self._lines: list[bytes] = []
        self._decorations: dict[Column, Decoration] = {}
        for column in self.sheet.columns.values():
            if not column.is_text and (decoration := decoration_of(self.table.texts(column.index))):
                self._decorations[column] = decoration

    def trial(self, rows: Sequence[Row]) -> Evaluation:
        """The evaluation as it would be with these rows. Nothing changes."""
        return self._evaluate(self._to_texts([self._cells(row) for row in rows])) if rows else self.evaluation

    def extend(self, rows: Sequence[Row]) -> Evaluation:
        """Append the rows, whatever the asserts then say."""
        if not rows:
            return self.evaluation
        sources = [self._cells(row) for row in rows]
        texts = self._to_texts(sources)
        self.evaluation = self._evaluate(texts)
        for column, more in zip(self._texts, texts, strict=True):
            column += more
        if self.is_incremental:
            self._lines.append(self._write(sources))
        else:
            self._sources += sources
        return self.evaluation

    def computed(self, evaluation: Evaluation, count: int) -> dict[str, list[str]]:
        """The computed cells of the last `count` rows by header, as written. A cell with no value is blank."""
        cells = {}
        for rule in self._rules:
            values, width = evaluation.results[rule], evaluation.widths[rule]
            decoration = self._decorations.get(self.sheet.columns[rule.name], BARE)
            values = [values] * count if isinstance(values, Fault) else values[len(values) - count :]
            cells[rule.name] = [
                "" if isinstance(value, Fault) or not is_writable(value) else written(value, width, decoration)
                for value in values
            ]
        return cells

    def edits(self) -> list[Edit]:
        """What appends the rows to `document.data` and updates the anchors, and any cells that new rows can change."""
        edits = anchor_edits(self.evaluation)
        if self.is_incremental:
            lines = b"".join(self._lines)
        else:
            lines = self._write(self._sources)
            edits += cell_edits(self.document, review_cells(self.evaluation)[0])
        return [*edits, (self.table.end, self.table.end, lines)]

    def render(self) -> bytes:
        return apply_edits(self.document.data, self.edits())

    def _cells(self, row: Row) -> list[str]:
        cells = [""] * len(self.table.headers)
        for header, source in row.items():
            column = self.sheet.columns.get(header)
            if not column or column.rule:
                inputs = ", ".join(name for name, column in self.sheet.columns.items() if not column.rule)
                raise DocumentError(f"#{self.sheet.id} has no input column {header!r}; its inputs are {inputs}")
            if not is_one_cell(source) or "\0" in source:
                raise DocumentError(f"the cell for {header} holds a line break, a NUL or an unescaped `|`")
            decoration = self._decorations.get(column, BARE)
            number = read_number(source.strip()) if any(decoration) else None
            if number and number.decoration == BARE and not number.is_percent:  # Or the column would mix units.
                source = written(number.value, number.width, decoration)
            cells[column.index] = source.strip()
        if not any(cells):
            raise DocumentError("a row needs at least one cell that is not blank")
        return cells

    def _to_texts(self, sources: list[list[str]]) -> list[list[str]]:
        used = {0, *(column.index for column in self.sheet.columns.values() if column.is_read)}
        return [[cell_text(row[at]) for row in sources] if at in used else [] for at in range(len(self._texts))]

    def _evaluate(self, texts: list[list[str]]) -> Evaluation:
        before = self.evaluation
        if self.is_incremental and before.row_count(self.sheet.id):
            after = Evaluation(self.document, None, Added(self.sheet.id, texts), before)
            # A width that grew, or a column that failed as a whole, bears on the earlier rows too.
            if all(
                after.widths[rule] == before.widths[rule]
                and isinstance(after.results[rule], list)
                and isinstance(before.results[rule], list)
                for rule in self._rules
            ):
                return after
        whole = [old + new for old, new in zip(self._texts, texts, strict=True)]
        return Evaluation(self.document, None, Added(self.sheet.id, whole))

    def _write(self, sources: list[list[str]]) -> bytes:
        for header, cells in self.computed(self.evaluation, len(sources)).items():
            for row, cell in zip(sources, cells, strict=True):
                row[self.sheet.columns[header].index] = cell
        return b"".join(f"| {' | '.join(row)} |".encode() + self.document.newline for row in sources)


def _is_incremental(document: Document, sheet: str) -> bool:
    moved: set[Statement] = set()  # By a new row, through some total.
    for statement in document.order:
        columns = ((node.value, reduced(node)) for node in statement.nodes)
        totals = {name for name, column in columns if column and column.target and column.target.sheet == sheet}
        if totals or not moved.isdisjoint(dependencies(statement)):
            moved.add(statement)
            if statement.kind == "rule" or totals & {"NPV", "IRR"}:
                return False
    return True
