"""Completing the ledger of a run that died.

`python -m spendgate.runs.recovery LEDGER RUN_ID JOURNAL_DESCRIPTOR FOUND` is what a run's watchdog calls.
"""

import os
import socket
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from spendgate.budgets.amounts import NOTHING, Amount, dollars, total
from spendgate.budgets.records import Entry
from spendgate.budgets.value import replace
from spendgate.errors import SpendgateError
from spendgate.ledger import files
from spendgate.ledger.rows import allowance_entry
from spendgate.ledger.run import RunLedger
from spendgate.runs.journal import Replay, read_journal, remove_journal, replay

if TYPE_CHECKING:
    from spendgate.budgets.store.store import Store


def recover(path: str, store: "Callable[[], Store]") -> str:
    """Add what an open ledger's dead run left out, and say what that was. The caller holds the ledger's claim."""
    ledger = RunLedger.recovering(files.read(path) or b"", os.path.basename(path))
    run = ledger.unclosed
    assert run
    note = f"the last run on {path} never closed"
    if (journal := read_journal(run.run_id)) and (missing := _missing(ledger, journal)) is not None:
        ledger.facts = journal.facts
        files.replace(path, _completed(ledger, missing))
        remove_journal(run.run_id)
        return f"{note}: its record is restored, with calls in flight charged in full"
    most = run.allowance or _spent_by_format_1(path, run.run_id, store())
    gap = most.minus(run.recorded).highest(NOTHING)
    files.replace(path, _completed(ledger, [allowance_entry(gap, 0, time.time())] * any(gap)))
    return f"{note}, and no journal gives its spend: it is charged the most that it can be, {dollars(most.nano_usd)}"


def restore(path: str, run_id: str, journal: Replay) -> None:
    """For the watchdog, which still holds the run's claim: put the run's own ledger back, whatever is there."""
    ledger = RunLedger.recovering(journal.ledger, os.path.basename(path))
    if (missing := _missing(ledger, journal)) is not None:
        ledger.facts = journal.facts
        files.replace(path, _completed(ledger, missing))
        remove_journal(run_id)


def _missing(ledger: RunLedger, journal: Replay) -> list[Entry] | None:
    """The entries that have no row yet, or None if the rows are not this journal's."""
    run = ledger.unclosed
    assert run
    entered, missing = journal.entries[: run.entries], journal.entries[run.entries :]
    return missing if total(entry.amount for entry in entered) == run.recorded else None


def _completed(ledger: RunLedger, entries: Iterable[Entry]) -> list[bytes]:
    step = ledger.steps
    for entry in entries:
        step += entry.steps
        ledger.add(replace(entry, step=step))
    ledger.end("killed")
    return ledger.render()


def _spent_by_format_1(path: str, run_id: str, store: "Store") -> Amount:
    """A ledger of format 1 states no allowance. Its run kept its journal in the store."""
    with store.transaction() as transaction:
        found = transaction.unclosed_run(f"ledger:{socket.gethostname() if store.database.remote else ''}:{path!a}")
    return total(entry.amount for entry in found[1]) if found and found[0].id == run_id else NOTHING


def _watchdog(path: str, run_id: str, journal_descriptor: str, found: str) -> None:
    """`found` says whether the ledger was present once the program had been ended. If so, only its owner removes it."""
    with open(int(journal_descriptor), "rb") as file, files.inherited_claim(path, sys.stdout.fileno()) as is_ours:
        file.seek(0)
        if is_ours and (found == "missing" or os.path.lexists(path)) and (journal := replay(file.read())):
            restore(path, run_id, journal)


if __name__ == "__main__":
    with suppress(SpendgateError):  # Nobody is left to tell, and the next run on the ledger tries again.
        _watchdog(*sys.argv[1:])
