"""The ledger that a run writes."""

import hashlib
import re
from collections.abc import Sequence
from typing import Literal

from spendgate.budgets.limits import NOTHING, Limits
from spendgate.budgets.money import usd_text
from spendgate.budgets.records import Entry
from spendgate.errors import LedgerError
from spendgate.ledger import template
from spendgate.ledger.cells import table_row
from spendgate.ledger.rows import Layout


class RunLedger:
    def __init__(self, opening: bytes | None, limits: Limits, *, run_id: str, started: float, name: str) -> None:
        if opening:
            raise LedgerError(f"{name} exists, and going on from a ledger is not built yet")
        self.limits, self.spent, self.has_policy, self.digest, self.steps = limits, NOTHING, False, "", 0
        self._entries: list[Entry] = []

    def objection(self, projected: Sequence[Entry]) -> str | None:
        return None

    def add(self, entry: Entry) -> None:
        self._entries.append(entry)

    def end(self, how: Literal["closed", "killed"]) -> None:
        pass

    def render(self) -> list[bytes]:
        layout, total, rows = Layout(template.CALL_COLUMNS, ()), NOTHING, ""
        for entry in self._entries:
            total = total.plus(entry.amount)
            for line, row in zip(entry.lines, layout.rows(entry), strict=True):
                row["Cost"] = usd_text(line.nano_usd, 9)
                rows += table_row([row[name] for name in template.CALL_COLUMNS]) + "\n"
        text = template.new_ledger(self.limits, sealed=False).replace("\n```vmark #calls", rows + "\n```vmark #calls")
        values = dict(zip(template.TOTALS, map(str, total), strict=True), spent="$" + usd_text(total[0], 9))
        values["remaining"] = "$" + usd_text((self.limits.caps[0] or 0) - total[0], 9)
        text = re.sub(r"[$\d.]+(?=\*\*<!--vmark=calls\.(\w+))", lambda found: values[found[1]], text)
        self.digest = hashlib.sha256(text.encode()).hexdigest()[:32]
        return [text.encode()]
