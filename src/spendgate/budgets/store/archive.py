"""Moving old calls out of the store, into a file. Their totals stay, so reports and balances do not change."""

import os
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec

from spendgate.budgets.amounts import usd_text
from spendgate.budgets.store.database import decoding
from spendgate.budgets.store.store import Store
from spendgate.budgets.store.transaction import decode_entry
from spendgate.errors import UsageError

_PAGE = 500


class _ArchivedKey(msgspec.Struct):
    at: float
    call: str


def archive_calls(store: Store, until: float, path: str) -> int:
    """Write every call held before `until` to a new file, one JSON object a line, and return how many there were.

    Only calls that have been read back from the synced file are deleted, a page at a time.
    """
    if until > store.read("SELECT 1")[0]:
        raise UsageError("only days that have ended in UTC can be archived; give an earlier one")
    try:
        file = open(path, "x+b")  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"cannot create {path}: {error.strerror}; name a new file") from None
    with file:
        file.writelines(msgspec.json.encode(call) + b"\n" for call in _calls(store, until))
        file.flush()
        os.fsync(file.fileno())
        folder = os.open(os.path.dirname(os.path.abspath(path)), os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
        with store.transaction() as transaction:
            name = os.fsencode(os.path.abspath(path)).decode(errors="replace")
            transaction.database.execute("INSERT INTO archives VALUES (?, ?) ON CONFLICT DO NOTHING", (until, name))
        file.seek(0)
        count = 0
        while keys := [msgspec.json.decode(line, type=_ArchivedKey) for line in islice(file, _PAGE)]:
            with store.transaction() as transaction:
                rows = [(key.at, key.call) for key in keys]
                transaction.database.execute_many("DELETE FROM calls WHERE at = ? AND call_id = ?", rows)
            count += len(keys)
            time.sleep(0.002)  # SQLite has no queue, so a gateway gets its turn only while the lock is free.
    return count


def _calls(store: Store, until: float) -> Iterator[dict[str, Any]]:
    query = (
        "SELECT at, call_id, budgets, nano_usd, entry FROM calls WHERE (at, call_id) > (?, ?) AND at < ? "
        f"ORDER BY at, call_id LIMIT {_PAGE}"
    )
    after = -1.0, ""
    while rows := store.read(query, (*after, until))[1]:
        for at, call_id, budgets, nano_usd, text in rows:
            with decoding(store.database, f"call {call_id}"):
                entry = decode_entry(text)
            lines = [msgspec.structs.asdict(line) | {"rates": line.rates._asdict()} for line in entry.lines]
            call = {"call": call_id, "budgets": budgets.split(), "usd": usd_text(nano_usd)}
            yield call | msgspec.structs.asdict(entry) | {"at": at, "lines": lines}
        after = rows[-1][:2]
