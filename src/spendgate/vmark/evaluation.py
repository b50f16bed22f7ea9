"""Evaluates a document, a whole column at a time."""

from collections.abc import Mapping
from datetime import date
from decimal import Decimal, InvalidOperation, localcontext
from itertools import repeat
from typing import Any

from spendgate.vmark.document import Column, Document
from spendgate.vmark.findings import Finding, counted
from spendgate.vmark.functions import apply, derived_width, first_fault, guarded, refuse
from spendgate.vmark.names import reduced
from spendgate.vmark.syntax import Expr, Statement
from spendgate.vmark.values import (
    ARITHMETIC,
    DIGITS,
    Fault,
    Numbers,
    Value,
    date_readings,
    describe,
    read_column,
    step,
    tagged,
    written,
)

MAX_DISCOUNTS = 1_000_000  # Each rate discounts the whole column, so a rate for each row takes quadratic time.


class Assertion:
    """`holds` is None if the assert could not be evaluated, and `cause` then names the cell or binding at fault."""

    def __init__(self, statement: Statement, result: bool | Fault, operands: dict[str, str]) -> None:
        self.statement = statement
        self.sheet = statement.sheet
        self.source = statement.source
        self.text = self.substituted = statement.text
        self.holds = result if isinstance(result, bool) else None
        self.cause = result.cause if isinstance(result, Fault) else ""
        self.operands = operands
        pieces, at = [], 0
        for node in statement.nodes:
            if node.op == "name" and node.value in operands:
                pieces += [self.text[at : node.offset], operands[node.value]]
                at = node.offset + len(node.value)
        self.substituted = "".join(pieces) + self.text[at:]


class Added:
    """Rows that are not in the document: for each column of the sheet's table, the text of their cells."""

    def __init__(self, sheet: str, texts: list[list[str]]) -> None:
        self.sheet = sheet
        self.texts = texts


class Evaluation:
    """Every value of a document.

    `scalars` and `columns` (the computed ones) are keyed by id, in the order of evaluation. A binding with no value is
    left out, and a row that failed holds a `Fault`. `findings` are those that evaluation raised; `check` has them all.

    `scenario` overrides params by id. With `added` and `earlier`, only the added rows of that sheet are evaluated and
    reduces carry on from `earlier`; `Tally` knows when that is sound.
    """

    def __init__(
        self,
        document: Document,
        scenario: Mapping[str, Decimal] | None = None,
        added: Added | None = None,
        earlier: "Evaluation | None" = None,
    ) -> None:
        self.document = document
        self.scalars: dict[str, Value] = {}
        self.columns: dict[str, list[Any]] = {}
        self.assertions: list[Assertion] = []
        self.findings: list[Finding] = []
        self.results: dict[Statement, Any] = {}
        self.widths: dict[Statement, int | None] = {}
        self._scenario = scenario or {}
        self._added = added
        self._earlier = earlier
        self._first_row: int = earlier.row_count(added.sheet) if earlier and added else 0
        self._inputs: dict[Column, tuple[list[Any], int | None]] = {}
        self._totals: dict[tuple[str, Column], Any] = {}
        self._anchored = {anchor.id for anchor in document.anchors}
        with localcontext(ARITHMETIC):
            for statement in document.order:
                self._evaluate(statement)
        self._earlier = None  # Or a long run would keep every evaluation alive.

    @property
    def holds(self) -> bool:
        """Whether every assert is true. One that cannot be evaluated is not."""
        return all(assertion.holds for assertion in self.assertions)

    def row_count(self, sheet: str) -> int:
        return self._skipped(sheet) + len(self._texts(sheet, 0))

    def label(self, sheet: str, row: int) -> str:
        return self._texts(sheet, 0)[row]

    def written(self, statement: Statement) -> str | None:
        """A scalar at its width, or None if it has no value."""
        result = self.results[statement]
        return None if isinstance(result, Fault) else written(result, self.widths[statement])

    def _skipped(self, sheet: str) -> int:
        return self._first_row if self._added and self._added.sheet == sheet else 0

    def _texts(self, sheet: str, column: int) -> list[str]:
        table = self.document.sheets[sheet].table
        assert table is not None
        if not (self._added and self._added.sheet == sheet):
            return table.texts(column)
        return self._added.texts[column] if self._first_row else table.texts(column) + self._added.texts[column]

    def _evaluate(self, statement: Statement) -> None:
        if self._earlier and self._added and statement.kind == "rule" and statement.sheet != self._added.sheet:
            result, width = self._earlier.results[statement], self._earlier.widths[statement]
        elif statement.fault:
            result, width = statement.fault, None
        else:
            result, width = self._run(statement)
            width = width if statement.precision is None else statement.precision
            result = self._bind(statement, result, width)
        self.results[statement], self.widths[statement] = result, width
        if statement.kind == "assert":
            self.assertions.append(Assertion(statement, result, self._operands(statement, result)))
        elif isinstance(result, list):
            self.columns[statement.id] = result
        elif not isinstance(result, Fault):
            self.scalars[statement.id] = result

    def _operands(self, statement: Statement, result: object) -> dict[str, str]:
        scalars = [node for node in statement.nodes if isinstance(node.target, Statement) and isinstance(result, bool)]
        return {node.value: text for node in scalars if (text := self.written(node.target)) is not None}

    def _run(self, statement: Statement) -> tuple[Any, int | None]:
        if statement.kind == "param":
            return self._scenario.get(statement.id, statement.expr.value), None
        values: list[Any] = []
        widths: list[int | None] = []
        for node in statement.nodes:
            if node.op == "literal":
                value, width = node.value, node.width
            elif node.op == "name":
                value, width = self._read(node.target)
            else:
                count = len(node.args)
                value, width = self._operate(node, values[-count:], widths[-count:])
                del values[-count:], widths[-count:]
            values.append(value)
            widths.append(width)
        return values[0], widths[0]

    def _operate(self, node: Expr, args: list[Any], widths: list[int | None]) -> tuple[Any, int | None]:
        name, last = node.value or node.op, node.args[-1]
        width = derived_width(name, widths, last.value if last.op == "literal" else None)
        if reduced(node):
            return self._reduce(name, last.target, args), width
        if name == "-" and all(map(_has_dates, args)):
            width = 0
        return apply(name, args), width

    def _read(self, target: Column | Statement) -> tuple[Any, int | None]:
        if isinstance(target, Statement):
            return self.results[target], self.widths[target]
        if target.rule:
            return self._read(target.rule)
        if target not in self._inputs:
            self._inputs[target] = self._read_input(target)
        return self._inputs[target]

    def _read_input(self, column: Column) -> tuple[list[Any], int | None]:
        if self._earlier and self._added and column.sheet != self._added.sheet:
            return self._earlier._inputs[column]
        texts = self._texts(column.sheet, column.index)
        if column.is_text:
            return texts, None
        values, width = read_column(texts)
        if self._earlier and (before := self._earlier._inputs[column][1]) is not None:
            width = max(width or 0, before)
        if not isinstance(values, Numbers):
            for row, value in enumerate(values):
                if isinstance(value, Fault):
                    self.findings.append(_bad_date(column, self.label(column.sheet, row), texts[row]))
                    values[row] = Fault(value.message, "DATE", cause=f"{self._cell(column, row)}: {value.message}")
        return values, width

    def _cell(self, column: Column | Statement, row: int) -> str:
        return f"{column.id}, row {self._skipped(column.sheet) + row + 1} ({self.label(column.sheet, row)[:60]})"

    def _reduce(self, name: str, column: Column, args: list[Any]) -> Any:
        cells = args[-1]
        if isinstance(cells, Fault):
            return cells
        rows = self._skipped(column.sheet) + len(cells)
        if (name, column) not in self._totals:
            carried = self._earlier._totals.get((name, column)) if self._earlier else None
            is_final = isinstance(carried, Fault) or (carried is not None and not self._skipped(column.sheet))
            self._totals[name, column] = carried if is_final else self._total(name, column, cells, carried)
        total = self._totals[name, column]
        if isinstance(total, Fault):
            return total
        if not rows and name not in ("SUM", "COUNT"):
            return Fault(f"{name}() needs at least one row, and {column.id} has none")
        if name in ("NPV", "IRR"):
            from spendgate.vmark.finance import internal_rate, net_present_value

            if name == "IRR":
                return guarded(internal_rate, cells)
            if not isinstance(rates := args[0], list):
                return guarded(net_present_value, cells, rates)
            if len(set(rates)) * len(cells) > MAX_DISCOUNTS:
                return Fault(f"NPV() is limited to {MAX_DISCOUNTS:,} rates times rows; use fewer different rates")
            return tagged(list(map({r: guarded(net_present_value, cells, r) for r in set(rates)}.__getitem__, rates)))
        return Decimal(rows) if name == "COUNT" else apply("/", [total, Decimal(rows)]) if name == "AVG" else total

    def _total(self, name: str, column: Column, cells: list[Any], carried: Any) -> Any:
        """The running sum, least or greatest, or why there is none."""
        if not isinstance(cells, Numbers) and (fault := first_fault(cells)):
            return fault
        if name == "COUNT":
            return None
        is_extreme = name in ("MIN", "MAX")
        seen = [] if carried is None else [carried]
        kind = date if is_extreme and _has_dates(seen or cells[:1]) else Decimal
        if kind is date or not isinstance(cells, Numbers):
            for row, cell in enumerate(cells):
                if not isinstance(cell, kind):
                    message = refuse(name, "all numbers or all dates" if is_extreme else "numbers", cell).message
                    return Fault(f"{self._cell(column, row)}: {message}")
        if is_extreme:
            return (min if name == "MIN" else max)(seen + cells, default=None)
        return guarded(sum, cells, carried or Decimal(0))

    def _bind(self, statement: Statement, result: Any, width: int | None) -> Any:
        """Round the result to its width, and report whatever went wrong in it."""
        if statement.kind == "assert":
            if not isinstance(result, bool | Fault):
                result = Fault(f"an assert needs a comparison, got {describe(result)}")
        elif statement.kind == "rule" and not (isinstance(result, Fault) and result.cause):
            cells = result if isinstance(result, list) else tagged([result] * len(self._texts(statement.sheet, 0)))
            result = _to_width(statement, cells, width, needs_width=True)
            if not isinstance(result, Numbers | Fault):
                return self._report_rows(statement, result)
        else:
            result = _to_width(statement, [result], width, needs_width=statement.id in self._anchored)
            result = result if isinstance(result, Fault) else result[0]
        if isinstance(result, Fault) and not result.cause:
            hint = {"suggestion": result.operand} if result.code == "PRECISION" and result.operand else {}
            self.findings.append(Finding(result.code, result.message, statement.sheet, statement.name, None, **hint))
            cause = f"{statement.id}: {result.message}" if statement.name else result.message
            return Fault(result.message, result.code, cause=cause)
        return result

    def _report_rows(self, rule: Statement, cells: list[Any]) -> list[Any]:
        lost = 0
        inputs = [read for read in rule.reads if read in self._inputs and read.sheet == rule.sheet]
        for row, fault in enumerate(cells):
            if not isinstance(fault, Fault):
                continue
            if fault.cause:
                lost += 1
                continue
            refused = fault.operand if isinstance(fault.operand, str) else None
            culprit = next((column for column in inputs if self._inputs[column][0][row] == refused), None)
            message = f"{culprit.name}: {fault.message}" if culprit else fault.message
            self.findings.append(Finding(fault.code, message, rule.sheet, rule.name, self.label(rule.sheet, row)))
            cells[row] = Fault(message, fault.code, cause=f"{self._cell(culprit or rule, row)}: {fault.message}")
        if lost:
            message = f"{counted(lost, 'row')} not verified (upstream DATE errors)"
            self.findings.append(Finding("NOTE", message, rule.sheet, rule.name, suppressedCount=lost))
        return cells


def _has_dates(value: Any) -> bool:
    if isinstance(value, list):
        return not isinstance(value, Numbers) and date in map(type, value)
    return isinstance(value, date)


def _to_width(statement: Statement, values: list[Any], width: int | None, needs_width: bool) -> list[Any] | Fault:
    kinds = {Decimal} if values and isinstance(values, Numbers) else set(map(type, values))
    if bool in kinds:
        return Fault("a boolean cannot be bound to a name; use it in IF() or in an assert")
    if Decimal not in kinds:
        return values[:] if values else Numbers()
    if width is None:
        name = statement.name if statement.name.isidentifier() else f'"{statement.name}"'
        remedy = f"declare the width: `{name} precision N = …`"
        return Fault(f"`{statement.text}` has no derivable precision", "PRECISION", remedy) if needs_width else values
    try:
        if width < DIGITS and len(kinds) == 1:
            return Numbers(map(Decimal.quantize, values, repeat(step(width))))
        if width < DIGITS:
            return [value.quantize(step(width)) if isinstance(value, Decimal) else value for value in values]
    except InvalidOperation:
        pass
    return Fault(f"the value and its decimals need more than {DIGITS} digits", "PRECISION")


def _bad_date(column: Column, label: str, text: str) -> Finding:
    readings = date_readings(text) or []
    details: dict[str, object] = {"raw": text}
    if len(readings) == 1:
        details["isoFix"] = str(readings[0])
    elif readings:
        details.update(altA=str(readings[0]), altB=str(readings[1]), daysApart=abs((readings[0] - readings[1]).days))
    return Finding("DATE", "", column.sheet, column.name, label, **details)
