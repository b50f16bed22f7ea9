"""The parts of a ledger that are there only for its readers: the table of spend by model, and the layout of its rows.

VisiMark has no grouped sum, so to other tools the table by model is prose. `spendgate check` recomputes it.
"""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal, localcontext
from functools import cache
from itertools import pairwise

from spendgate.budgets.amounts import money, nano_up
from spendgate.ledger.cells import CALL_COLUMNS, MAX_NAME_CHARS, cell_name, escape
from spendgate.vmark import Document, Edit, Evaluation, Finding, Table, apply_edits, parse, read_number
from spendgate.vmark.values import ARITHMETIC

MARK = "<!--spendgate:by-model-->"
COLUMNS = ("Model", "Calls", "Spent")
MAX_MODELS = 12

_LINE = re.compile(rb"[^\r\n]+")
_PADDED = ("Model", "Time", "Label", "Note", "Provider")
_MAX_PADDED_CHARS = 60
_NONE = (0, Decimal(0))
_NO_BREAK_SPACE = "\u00a0"


def table_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def lay_out(document: Document, table: Table, rows: Sequence[Sequence[str]]) -> bytes:
    """Lines for these cells, padded if the table's own header is."""
    lines = _LINE.finditer(document.data, table.start)
    header, rule = (next(lines)[0].decode() for _ in range(2))
    if len(header) == len(rule):
        cells = rule.strip().strip("|").split("|")
        formats = [f"{'>' if cell.rstrip().endswith(':') else '<'}{max(len(cell) - 2, 1)}" for cell in cells]
        rows = [list(map(format, row, formats)) for row in rows]
    newline = document.newline.decode()
    return "".join([table_row(row) + newline for row in rows]).encode()


def by_model_table(rows: Iterable[Sequence[str]] = ()) -> str:
    return "\n".join(map(table_row, [COLUMNS, (":--", "--:", "--:"), *rows]))


def header_padding(header: str, chars: int) -> str:
    """What makes a header about as wide as a cell of that many characters: no-break spaces, which VisiMark trims.

    GitHub wraps the cells of a wide table wherever it can, down to the width of each column's header.
    """
    return _NO_BREAK_SPACE * round(2.1 * min(chars, _MAX_PADDED_CHARS) - 1.8 * len(header))


class Overview:
    """Follows the rows that are added to a document. A document without these parts gets no edits."""

    def __init__(self, evaluation: Evaluation) -> None:
        self._document = document = evaluation.document
        self._tables = _marked_tables(document)
        self._models: dict[str, tuple[int, Decimal]] = {}  # Calls and dollars, by the cell in `Model`.
        self._names: dict[str, str] = {}  # What the table by model shows for each of those cells.
        self._longest = dict.fromkeys(_PADDED, 0)
        sheet = document.sheets.get("calls")
        self._calls = sheet.table if sheet else None
        self._index = {name: column.index for name, column in sheet.columns.items()} if sheet else {}
        if not (self._calls is not None and {"Model", "ModelCalls", "Cost"} <= self._index.keys()):
            self._tables = []
        self._stored = list(map(_cells, self._tables))
        self._is_ours = self._calls is not None and tuple(self._calls.headers) == CALL_COLUMNS
        if self._tables and self._calls is not None:
            models, calls, costs = (self._calls.sources(self._index[name]) for name in ("Model", "ModelCalls", "Cost"))
            self._count(models, calls, evaluation.columns.get("calls.Cost", costs)[: len(models)])

    def add(self, rows: Sequence[Sequence[str]]) -> None:
        """`rows` have every cell, the computed ones too."""
        if self._tables:
            self._count(*([row[self._index[name]] for row in rows] for name in ("Model", "ModelCalls", "Cost")))
        for name in _PADDED if self._is_ours else ():
            cells = {row[self._index[name]].partition("<!--{")[0] for row in rows}
            self._longest[name] = max([self._longest[name], *map(len, cells)])

    def edits(self) -> list[Edit]:
        newline = self._document.newline
        text = by_model_table(self._rows()).encode().replace(b"\n", newline) + newline
        return [(table.start, table.end, text) for table in self._stale()] + self._widen()

    def findings(self) -> list[Finding]:
        found = []
        for table in self._stale():
            stored, computed = ([", ".join(row) for row in rows] for rows in (_cells(table), [COLUMNS, *self._rows()]))
            wrong = next(pair for pair in zip([*stored, ""], [*computed, ""], strict=False) if pair[0] != pair[1])
            found.append(Finding("STALE", "", "calls", "by_model", None, stored=wrong[0], computed=wrong[1]))
        if not self._tables and any(s.id == "calls.spent_to_cent" for s in self._document.statements):
            found.append(
                Finding("NOTE", "the table of spend by model was removed, or its mark was, so it is unchecked")
            )
        return found

    def _count(self, models: Sequence[str], calls: Sequence[str], costs: Sequence[object]) -> None:
        whole = cache(lambda cell: int(_number(cell)))
        with localcontext(ARITHMETIC):
            for model, count, cost in zip(models, calls, costs, strict=True):
                calls_before, cost_before = self._models.get(model, _NONE)
                self._models[model] = calls_before + whole(count), cost_before + _number(cost)

    def _rows(self) -> list[tuple[str, ...]]:
        merged: dict[str, tuple[int, int]] = {}
        for cell, (calls, usd) in self._models.items():
            if cell not in self._names:
                self._names[cell] = escape(cell_name(cell)[:MAX_NAME_CHARS]) or "(no model)"
            before = merged.get(name := self._names[cell], (0, 0))
            merged[name] = before[0] + calls, before[1] + nano_up(usd)
        ranked = sorted(((n, *t) for n, t in merged.items() if any(t)), key=lambda row: (-row[2], row[0]))
        if len(ranked) > MAX_MODELS:
            ranked, rest = ranked[: MAX_MODELS - 1], ranked[MAX_MODELS - 1 :]
            ranked.append((f"{len(rest)} others", sum(row[1] for row in rest), sum(row[2] for row in rest)))
        return [(name, str(calls), money(nano)) for name, calls, nano in ranked]

    def _stale(self) -> list[Table]:
        cells = [COLUMNS, *self._rows()]
        return [table for table, stored in zip(self._tables, self._stored, strict=True) if stored != cells]

    def _widen(self) -> list[Edit]:
        if not (self._is_ours and self._calls is not None):
            return []
        edits = []
        data, start = self._document.data, self._calls.start
        header = next(_LINE.finditer(data, start))[0]
        for name, chars in self._longest.items():
            padding = header_padding(name, chars).encode()
            found = re.search(rb"\b%b((?:\xc2\xa0)*)" % name.encode() + rb"(?= ?\|)", header)
            if found and len(found[1]) < len(padding):
                edits.append((start + found.start(1), start + found.end(1), padding))
        return edits


def repair_overview(data: bytes) -> bytes:
    """The document with its table by model up to date."""
    return apply_edits(data, Overview(Evaluation(parse(data))).edits()) if MARK.encode() in data else data


def _marked_tables(document: Document) -> list[Table]:
    return [
        document.table_of(table)
        for mark, table in pairwise(document.elements)
        if mark.kind == "HtmlBlock" and table.kind == "Table"
        if document.data[mark.start : mark.end].strip() == MARK.encode()
        if all(table.start != owned.start for owned, _ in document.tabled)
    ]


def _cells(table: Table) -> list[tuple[str, ...]]:
    return [tuple(table.headers), *zip(*map(table.sources, range(len(table.headers))), strict=True)]


def _number(cell: object) -> Decimal:
    if isinstance(cell, str) and cell.isascii() and cell.replace(".", "", 1).isdigit() and len(cell) < 30:
        return Decimal(cell)
    if isinstance(cell, str):
        cell = (found := read_number(cell)) and found.value
    return cell if isinstance(cell, Decimal) else Decimal(0)
