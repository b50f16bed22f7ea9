"""A document opened as a ledger: what it allows, and what is wrong with it."""

import re
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Self

from spendgate import vmark
from spendgate.budgets.amounts import Limit
from spendgate.errors import LedgerError
from spendgate.ledger import files
from spendgate.ledger.cells import CAPS, COUNT_COLUMNS, TOTALS, ambiguous_count, one_line
from spendgate.ledger.marker import RUNS, read_marker
from spendgate.ledger.overview import Overview
from spendgate.vmark import Document, Edit, Evaluation, Finding, Tally
from spendgate.vmark.cells import cell_edits, decoration_of, review_cells
from spendgate.vmark.values import BARE, Decoration

if TYPE_CHECKING:
    from spendgate.ledger.seal import SealedRun


class Book:
    """`name` is the file's, for messages."""

    def __init__(self, data: bytes | Document, name: str) -> None:
        self.name = name
        try:
            self.document = data if isinstance(data, Document) else vmark.parse(data)
        except vmark.DocumentError as error:
            raise LedgerError(f"cannot read {name}: {error}") from None
        self.marker = read_marker(self.document)
        if self.marker.objection:
            raise LedgerError(f"cannot read {name}: {self.marker.objection}")
        sheet = self.document.sheets.get("calls")
        if sheet is None or sheet.table is None:
            raise LedgerError(
                f"{name} is not a ledger: it has no table with a `vmark #calls` block directly below it; "
                "`spendgate init` writes one"
            )
        self.sheet, self.table = sheet, sheet.table
        self.size_limit = files.SizeLimit(name, len(self.table.headers))
        self.inputs = [header for header, column in sheet.columns.items() if not column.rule]
        self.evaluation = Evaluation(self.document)
        self.tally = Tally(self.document, "calls", self.evaluation)

    @classmethod
    def load(cls, path: files.StrPath, name: str) -> Self:
        data = files.read(path)
        if data is None:
            raise LedgerError(f"cannot read {name}: no such file; `spendgate init` writes a new ledger")
        return cls(data, name)

    @cached_property
    def runs(self) -> "list[SealedRun]":
        """Those that have sealed it. Raises if a seal is broken."""
        if not self.marker.sealed:
            return []
        from spendgate.ledger import seal  # Hashing is slow to import, and a harness's own ledger needs none.

        try:
            return seal.verify(self.document)
        except seal.BrokenSeal as broken:
            raise LedgerError(
                f"the seal of {self.name} is broken: {broken}. Restore the file, or start a new ledger"
            ) from None

    @property
    def steps(self) -> int:
        """The number of its last step. A run may take several rows for one; any other row is a step."""
        return len(self.table) + (self.runs[-1].state.steps - self.runs[-1].state.rows if self.runs else 0)

    def cap(self, limit: Limit) -> Decimal | None:
        """Its cap on that limit. Any but the budget counts only if an assert ties it to its total."""
        wanted = f"{TOTALS[limit]}<=rates.{CAPS[limit]}"
        if limit is not Limit.USD and not any(
            rule.text.replace(" ", "") == wanted for rule in self.sheet.of_kind("assert")
        ):
            return None
        return number(self.evaluation, f"rates.{CAPS[limit]}")

    @cached_property
    def _review(self) -> tuple[list[Edit], list[Finding]]:
        stale, findings = review_cells(self.evaluation)
        return cell_edits(self.document, stale), findings

    @cached_property
    def ambiguous_counts(self) -> list[Finding]:
        """Counts such as `18.500`. One in a sealed row can no longer be put right, so it is only advice."""
        runs = self.document.sheets[RUNS].table if RUNS in self.document.sheets else None
        last_seal = runs and re.search(r"seal rows=([0-9]{1,18})", runs.sources(len(runs.headers) - 1)[-1])
        sealed_rows = int(last_seal[1]) if last_seal else 0
        found = []
        for column in filter(None, map(self.sheet.columns.get, COUNT_COLUMNS)):
            texts = [] if column.rule or column.is_text else self.table.texts(column.index)
            causes = {text: cause for text in set(texts) if (cause := ambiguous_count(text))}
            for row, text in enumerate(texts if causes else ()):
                if text in causes:
                    label, code = self.evaluation.label("calls", row), "NOTE" if row < sealed_rows else "TYPE"
                    found.append(Finding(code, f"row {row + 1} has {causes[text]}", "calls", column.name, label))
        return found

    def flaws(self, evaluation: Evaluation) -> list[str]:
        """Why its asserts cannot be trusted. A line that does not parse may have been meant as one."""
        flaws = [f"{a.source} cannot be evaluated: {a.cause}" for a in evaluation.assertions if a.holds is None]
        for found in (*self.document.findings, *self.ambiguous_counts, *self._review[1]):
            if found.is_problem and found.code != "ANCHOR" and not any(found.message in flaw for flaw in flaws):
                raw = f": {found.details['raw']}" if "raw" in found.details else ""
                cell = f" ({found.row}{raw})" if found.row else ""
                place = ".".join(filter(None, [found.sheet, found.name]))
                flaws.append(f"{found.code} {place}{cell}: {found.message or 'see `spendgate check`'}")
        return [one_line(flaw) for flaw in flaws]

    def problems(self, evaluation: Evaluation) -> list[str]:
        """Each assert that is false or cannot be trusted."""
        false = [f"{a.source}: {a.substituted} is false" for a in evaluation.assertions if a.holds is False]
        return [*map(one_line, false), *self.flaws(evaluation)]

    def decoration(self, header: str) -> Decoration:
        """What stands around the numbers of a column, such as `$`."""
        column = self.sheet.columns[header]
        return BARE if column.is_text else decoration_of(self.table.texts(column.index)) or BARE

    def empty_row(self) -> dict[str, str]:
        """A row of no cost, for asserts such as `MAX(Cost) <= 1` that say nothing of an empty table."""
        return dict.fromkeys(self.inputs, "0")

    def updates(self) -> tuple[list[Edit], bytes]:
        """The edits that bring its computed cells and anchors up to date, and the lines of the rows in `tally`."""
        *edits, (_, _, lines) = self.tally.edits()
        return edits + (self._review[0] if self.tally.is_incremental else []), lines

    def overview(self) -> Overview:
        """Of the document's own rows. Where a new row can change their costs, of the costs as they now are."""
        return Overview(self.evaluation if self.tally.is_incremental else self.tally.evaluation)


def split_lines(lines: bytes) -> list[list[str]]:
    """The cells of lines that a `Tally` wrote."""
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line.decode())[1:-1]] for line in lines.splitlines()]


def number(evaluation: Evaluation, name: str) -> Decimal | None:
    value = evaluation.scalars.get(name)
    return value if isinstance(value, Decimal) else None
