"""Compares computed cells with their rules, and checks each column's decoration."""

from collections.abc import Iterator
from decimal import Decimal
from operator import ne

from spendgate.vmark.document import Column, Document
from spendgate.vmark.edits import Edit, row_edits
from spendgate.vmark.evaluation import Evaluation
from spendgate.vmark.findings import Finding
from spendgate.vmark.syntax import Statement
from spendgate.vmark.table import Table, cell_text, is_one_cell
from spendgate.vmark.values import (
    BARE,
    Decoration,
    Fault,
    Numbers,
    Value,
    describe,
    match_number,
    plain_width,
    read_number,
    shows,
    written,
)


class StaleCell:
    __slots__ = ("column", "computed", "row", "stored")

    def __init__(self, column: Column, row: int, stored: str, computed: str) -> None:
        self.column = column
        self.row = row
        self.stored = stored
        self.computed = computed


def table_of(document: Document, sheet: str) -> Table:
    table = document.sheets[sheet].table
    assert table is not None
    return table


def decoration_of(texts: list[str]) -> Decoration | None:
    """That of a column's first number, if it has one."""
    numbers = filter(None, map(read_number, texts))
    return next((number.decoration for number in numbers if not number.is_percent), None)


def is_writable(value: Value, source: str = "") -> bool:
    """Whether the value, put into a cell that now holds `source`, would read back as itself and stay text."""
    if not isinstance(value, str):
        return True
    if not is_one_cell(value) or "<" in value or value.endswith("\\"):
        return False
    return cell_text(source.replace(cell_text(source), value, 1)) == value


def review_cells(evaluation: Evaluation) -> tuple[list[StaleCell], list[Finding]]:
    """The stale cells in the order of evaluation, and what keeps others from being judged."""
    document = evaluation.document
    columns = [column for sheet in document.sheets.values() for column in sheet.columns.values() if not column.is_text]
    mixed = {column: found for column in columns if (found := _mixed_units(evaluation, column))}
    findings = list(mixed.values())
    tainted: set[Column | Statement] = set(mixed)
    stale = []
    for rule in document.order:
        if rule.kind != "rule":
            continue
        column = document.sheets[rule.sheet].columns[rule.name]
        if column in tainted or not tainted.isdisjoint(rule.reads):
            tainted.add(column)
        elif not isinstance(values := evaluation.results[rule], Fault):
            table = table_of(document, rule.sheet)
            texts, width = table.texts(column.index), evaluation.widths[rule]
            decoration = decoration_of(texts) or BARE
            sources = [] if isinstance(values, Numbers) else table.sources(column.index)
            for row in _stale_rows(texts, values, width):
                if not sources or is_writable(values[row], sources[row]):
                    stale.append(StaleCell(column, row, texts[row], written(values[row], width, decoration)))
                else:
                    message = f"{describe(values[row])} cannot be written in this cell as plain text"
                    findings.append(Finding("TYPE", message, rule.sheet, rule.name, table.texts(0)[row]))
    return stale, findings


def _stale_rows(texts: list[str], values: list[Value | Fault], width: int | None) -> Iterator[int]:
    if isinstance(values, Numbers) and plain_width(texts) is not None and not any(map(ne, map(Decimal, texts), values)):
        return
    for row, (text, value) in enumerate(zip(texts, values, strict=False)):
        if not isinstance(value, Fault) and not shows(text, value, width):
            yield row


def _mixed_units(evaluation: Evaluation, column: Column) -> Finding | None:
    table = table_of(evaluation.document, column.sheet)
    texts = table.texts(column.index)
    distinct = list(dict.fromkeys(texts))
    values = evaluation.results[column.rule] if column.rule else None
    if plain_width(distinct) is not None or (isinstance(values, list) and set(map(type, values)) == {str}):
        return None
    forms: dict[Decoration, str] = {}
    for text in distinct:
        if (number := match_number(text)) and not number.is_percent:
            forms.setdefault(number.decoration, text)
    if both := [text for form, text in forms.items() if all(form)]:
        raw, message = both[0], "a number is decorated on both sides"
    elif len(forms) > 1:
        raw = list(forms.values())[1]
        message = "column mixes units: " + " and ".join("".join(form) or "(none)" for form in list(forms)[:5])
    else:
        return None
    return Finding("UNIT", message, column.sheet, column.name, table.texts(0)[texts.index(raw)], raw=raw)


def cell_edits(document: Document, stale: list[StaleCell]) -> list[Edit]:
    rows: dict[tuple[str, int], dict[int, str]] = {}
    for cell in stale:
        rows.setdefault((cell.column.sheet, cell.row), {})[cell.column.index] = cell.computed
    return [
        edit
        for (sheet, row), texts in rows.items()
        for edit in row_edits(document.data, table_of(document, sheet), row, texts)
    ]
