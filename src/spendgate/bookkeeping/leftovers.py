"""Clearing a store of what runs that were killed have left in it."""

import ast
import os
import socket

from spendgate.budgets.store.store import Store
from spendgate.errors import LedgerError
from spendgate.ledger.reading import read_ledger


def forget_finished_journals(store: Store) -> int:
    """Drop the journals that format 1 kept for this machine's ledgers, and return how many.

    One stays for as long as its ledger has the run open, since nothing else says what that run spent.
    """
    prefix = f"ledger:{socket.gethostname() if store.database.remote else ''}:"
    _, runs = store.read("SELECT id, run_key FROM runs WHERE run_key LIKE 'ledger:%'")
    finished = [run for run, key in runs if key.startswith(prefix) and not _may_be_open(run, key[len(prefix) :])]
    with store.transaction() as transaction:
        for run in finished:
            transaction.forget_run(run)
    return len(finished)


def _may_be_open(run_id: str, quoted_path: str) -> bool:
    try:
        path = ast.literal_eval(quoted_path)
        os.stat(path)
        endings = [row.ended for row in read_ledger(path).verdict.rows if row.run_id == run_id]
    except FileNotFoundError:
        return False
    except (LedgerError, OSError, ValueError, SyntaxError):
        return True
    return not endings or endings[-1] == "open"
