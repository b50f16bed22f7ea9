"""A connection to the store: its transactions, the settlements that are written with the next one, and its lease."""

import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from spendgate.budgets.amounts import Amount
from spendgate.budgets.records import Entry
from spendgate.budgets.store.database import Database, unusable
from spendgate.budgets.store.schema import ensure_schema
from spendgate.budgets.store.transaction import LEASE_S, Posting, Transaction
from spendgate.errors import StoreError

_SETTLE_S = 0.01
_RENEW_S = LEASE_S / 4


class Store:
    """Only holds are written on a call's path. Losing a settlement only leaves its hold charged."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.owner = os.urandom(6).hex()
        self.lock = threading.Lock()
        self._has_schema = False
        self._calls = itertools.count()
        self._settlements: deque[Posting] = deque()
        self._leased: set[str] = set()  # Our open holds on named budgets.
        self._renewed = 0.0
        weakref.finalize(self, _close, database, os.getpid()).atexit = False

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        """A durable transaction that sees every settlement so far."""
        database = self.database
        with self.lock:
            try:
                transaction = Transaction(database, database.begin(), self.owner)
                if not self._has_schema:
                    ensure_schema(database)
                if settlements := list(self._settlements.copy()):
                    transaction.settle(settlements)
                renewed = self._renew(transaction) if self._leased else self._renewed
                yield transaction
                if self._leased and renewed == self._renewed:
                    renewed = self._renew(transaction)
                database.commit()
                self._has_schema, self._renewed = True, renewed
                for settled in settlements:
                    self._leased.discard(settled.call_id)
                    self._settlements.popleft()
            except BaseException as error:
                database.rollback()
                if isinstance(error, database.errors):
                    raise self._unusable(error) from error
                raise

    def read(self, sql: str, parameters: Sequence[object] = ()) -> tuple[float, list[Any]]:
        """The database's time and the rows of one query, without a transaction's wait for other processes."""
        if not self._has_schema:
            with self.transaction():
                pass
        with self.lock:
            try:
                return self.database.read(sql, parameters)
            except self.database.errors as error:
                raise self._unusable(error) from error

    def posting(
        self, worst: Entry, amount: Amount, runs: tuple[str, ...], budgets: tuple[tuple[str, int], ...]
    ) -> Posting:
        """A new call, with an id that sorts by time."""
        call_id = f"{int(worst.at * 1e6):014x}{next(self._calls):010x}{self.owner}"
        return Posting(call_id, worst, amount, runs, budgets)

    def hold(self, transaction: Transaction, postings: list[Posting]) -> None:
        """Write holds. Those on named budgets stay alive for as long as `flush` is called in time."""
        self._leased.update([posting.call_id for posting in postings if posting.budgets])
        transaction.hold(postings)

    def settle(self, posting: Posting) -> bool:
        """Queue a settlement, and say whether it is the first. Each transaction tries it until one commits."""
        self._settlements.append(posting)
        return len(self._settlements) == 1

    def flush_interval(self) -> float | None:
        """How soon after the last transaction there should be another, if there should."""
        return _SETTLE_S if self._settlements else _RENEW_S / 2 if self._leased else None

    def flush(self) -> None:
        if self._settlements or self._leased:
            with self.transaction():
                pass

    def _unusable(self, error: BaseException) -> StoreError:
        remedy = "check that it is up and can be reached" if self.database.remote else "repair it or name another"
        return unusable(self.database, error, remedy)

    def _renew(self, transaction: Transaction) -> float:
        """Extend the lease if that is due, and return when it was last extended."""
        if 0 <= transaction.now - self._renewed < _RENEW_S:
            return self._renewed
        transaction.renew_lease()
        return transaction.now


def _close(database: Database, pid: int) -> None:
    if pid == os.getpid():  # A forked child must leave its parent's connection alone.
        database.close()
