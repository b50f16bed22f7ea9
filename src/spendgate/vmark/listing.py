"""What `eval` prints: a document's values, and the asserts that do not hold."""

from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal

from spendgate.errors import UsageError
from spendgate.vmark.document import Document
from spendgate.vmark.evaluation import Evaluation
from spendgate.vmark.values import Fault, canonical

Shown = str | list[str | None]

_ON_DEFAULTS = {True: ("pass", "holds"), False: ("fail", "also false"), None: ("unverified", "unverified")}


class Listing:
    def __init__(self, document: Document, scenario: Mapping[str, Decimal] | None) -> None:
        self.evaluation = Evaluation(document, scenario)
        self._scenario = scenario
        failed = scenario is not None and not self.evaluation.holds
        self._defaults = Evaluation(document).assertions if failed else None
        # Values that rest on a feature that was skipped must not pass for checked ones.
        self.unsupported = [found.message for found in document.findings if found.code == "UNSUPPORTED"]

    def values(self) -> dict[str, Shown]:
        """Scalars, then computed columns, by id."""
        return {id: self._shown(id) for id in (*self.evaluation.scalars, *self.evaluation.columns)}

    def get(self, name: str) -> Shown | None:
        """By id, or by a bare name that only one sheet binds. None if it is bound but has no value."""
        bindings = [s for s in self.evaluation.document.statements if s.kind in ("rule", "scalar", "param")]
        ids = [s.id for s in bindings if s.id == name] or [s.id for s in bindings if s.name == name]
        if not ids:
            raise UsageError(f"no value named {name}")
        if len(ids) > 1:
            raise UsageError(f"{name} is ambiguous: {', '.join(ids)}; give one of those")
        return self._shown(ids[0]) if ids[0] in self.evaluation.scalars or ids[0] in self.evaluation.columns else None

    def params(self) -> dict[str, dict[str, str]]:
        given = self._scenario or {}
        return {
            param.id: {
                "value": canonical(given.get(param.id, param.expr.value)),
                "default": canonical(param.expr.value),
                "source": "scenario" if param.id in given else "default",
            }
            for param in self.evaluation.document.statements
            if param.kind == "param"
        }

    def assertions(self) -> Iterator[dict[str, object]]:
        for index, assertion in enumerate(self.evaluation.assertions):
            keys = ("sheet", "source", "holds", "operands", "substituted")
            fields = {key: getattr(assertion, key) for key in keys}
            if assertion.holds is None:
                fields["cause"] = assertion.cause
            elif not assertion.holds and self._defaults:
                fields["defaults"] = _ON_DEFAULTS[self._defaults[index].holds][0]
            yield fields

    def complaints(self) -> Iterator[str]:
        for index, assertion in enumerate(self.evaluation.assertions):
            if assertion.holds:
                continue
            yield f"  ASSERT  #{assertion.sheet}   {assertion.text or assertion.source}"
            if assertion.holds is None:
                yield f"          cannot be evaluated: {assertion.cause}"
            else:
                on_defaults = self._defaults and _ON_DEFAULTS[self._defaults[index].holds][1]
                under = f" under scenario ({on_defaults} on defaults)" if on_defaults else ""
                yield f"          {assertion.substituted}   is false{under}"

    def _shown(self, id: str) -> Shown:
        if id in self.evaluation.scalars:
            return canonical(self.evaluation.scalars[id])
        return [None if isinstance(cell, Fault) else canonical(cell) for cell in self.evaluation.columns[id]]


def joined(value: Shown) -> str:
    return value if isinstance(value, str) else ", ".join("?" if cell is None else cell for cell in value)


def aligned(rows: Iterable[Iterable[str]], gap: int) -> list[str]:
    """Each row's fields, with all but its last padded to their column's width."""
    table = [list(row) for row in rows]
    widths: dict[int, int] = {}
    for row in table:
        for column, field in enumerate(row):
            widths[column] = max(widths.get(column, 0), len(field))
    return ["".join(field.ljust(widths[at] + gap) for at, field in enumerate(row[:-1])) + row[-1] for row in table]
