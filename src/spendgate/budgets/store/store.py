"""A process's connection to the store: transactions, settlements that wait for a ride, and its lease."""

import atexit
import os
import re
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from spendgate.budgets.folders import state_folder
from spendgate.budgets.store.database import Busy, Database, unusable
from spendgate.budgets.store.schema import ensure_schema
from spendgate.budgets.store.sqlite import MEMORY, Sqlite
from spendgate.budgets.store.transaction import LEASE_S, Posting, Transaction
from spendgate.errors import StoreError, UsageError

_TICK_S = 0.01
_RUSH_TICK_S = 0.05
_RUSH_HOLDS = 4
_RENEW_S = LEASE_S / 4
_RETRY_S = 0.25
_ADDRESS = re.compile(r"^\s*postgres(ql)?:|^[^/]*:[^/]*@|\b(password|dbname|host) *=")


class Store:
    """Only holds are written on a call's path. A settlement joins the next transaction, or a thread writes it soon.

    With `background=False` there is no such thread, and the caller calls `flush`.
    """

    def __init__(self, database: Database, *, background: bool = True) -> None:
        self.database = database
        self.owner = os.urandom(6).hex()
        self._background = background
        self._lock = threading.Lock()
        self._has_schema = False
        self._settlements: deque[Posting] = deque()
        self._leased: set[str] = set()  # Our open holds on named budgets.
        self._renewed = 0.0
        self._commits = 0
        self._keeper_lock = threading.RLock()
        self._keeping = False
        weakref.finalize(self, _close, database, os.getpid()).atexit = False

    @contextmanager
    def transaction(self, *, wait: bool = True) -> Iterator[Transaction]:
        """A durable transaction that sees every settlement so far. Without `wait`, raises `Busy` rather than block."""
        database = self.database
        if (database.remote and not wait) or not self._lock.acquire(timeout=-1 if wait else 0.002):
            raise Busy
        try:
            transaction = Transaction(database, database.begin(wait), self.owner)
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
            self._commits += 1
            for _ in settlements:
                self._leased.discard(self._settlements.popleft().call_id)
        except BaseException as error:
            database.rollback()
            if isinstance(error, database.errors):
                raise self._unusable(error) from error
            raise
        finally:
            self._lock.release()

    def read(self, sql: str, parameters: Sequence[object] = ()) -> tuple[float, list[Any]]:
        """The database's time and the rows of one query, without a transaction's wait for other processes."""
        if not self._has_schema:
            with self.transaction():
                pass
        with self._lock:
            try:
                return self.database.read(sql, parameters)
            except self.database.errors as error:
                raise self._unusable(error) from error

    def hold(self, transaction: Transaction, postings: list[Posting]) -> None:
        """Write holds, and keep those on named budgets alive until they are settled."""
        self._leased.update([posting.call_id for posting in postings if posting.budgets])
        transaction.hold(postings)
        if self._leased:
            self._keep()

    def settle(self, posting: Posting) -> None:
        """Queue a settlement. It is retried until it lands; if we die first, the hold stays charged."""
        self._settlements.append(posting)
        self._keep()

    def flush(self) -> None:
        if self._settlements or self._leased:
            with self.transaction():
                pass

    def disconnect_until(self, release: ExitStack) -> None:
        """Let the transaction under way end, close the connection, and allow no other until `release` closes."""
        release.enter_context(self._lock)
        self.database.close()

    def _unusable(self, error: BaseException) -> StoreError:
        remedy = "check that it is up and can be reached" if self.database.remote else "repair it or name another"
        return unusable(self.database, error, remedy)

    def _renew(self, transaction: Transaction) -> float:
        """Extend the lease if that is due, and return when it was last extended."""
        if 0 <= transaction.now - self._renewed < _RENEW_S:
            return self._renewed
        transaction.renew_lease()
        return transaction.now

    def _keep(self) -> None:
        with self._keeper_lock:
            if self._background and not self._keeping:
                self._keeping = True
                threading.Thread(target=self._keeper, name="spendgate-store", daemon=True).start()

    def _keeper(self) -> None:
        """Steps in only when calls have stopped coming, and leaves after a quiet second with nothing to keep."""
        last_commit = time.monotonic()
        while True:
            commits = self._commits
            # In a rush the next commit is never far off, and one from this thread would only get in its way.
            time.sleep(_RUSH_TICK_S if len(self._leased) > _RUSH_HOLDS else _TICK_S)
            quiet = time.monotonic() - last_commit > 1
            if commits == self._commits and (self._settlements or (quiet and self._leased)):
                try:
                    self.flush()
                except StoreError:
                    time.sleep(_RETRY_S)
            if commits != self._commits:
                last_commit = time.monotonic()
            with self._keeper_lock:
                if quiet and not self._settlements and not self._leased:
                    self._keeping = False
                    return


_open: weakref.WeakValueDictionary[tuple[int, str], Store] = weakref.WeakValueDictionary()
_opening = threading.Lock()
_forking = ExitStack()  # The locks that a fork holds. `_opening` guards it.


def store_url(url: str | os.PathLike[str] | None = None) -> str:
    """The store to use: the one named, else `SPENDGATE_STORE`, else a file in the state folder. Paths are absolute."""
    text = os.fspath(url or os.environ.get("SPENDGATE_STORE") or state_folder() / "store.db")
    scheme, separator, rest = text.strip().partition("://")
    if scheme in ("postgresql", "postgres", "memory") and separator:
        return text.strip()
    # Taken for a path, a mistyped address would become a new, empty store, with any password in its name.
    if (separator and scheme != "sqlite") or _ADDRESS.search(text):
        raise UsageError("that is not a kind of store; give a file's path, sqlite:///PATH or postgresql://…")
    return os.path.realpath(os.path.expanduser(rest if separator else text))


def lasting_store_url(url: str | None) -> str:
    """`store_url`, for a command whose work other processes must see."""
    if (resolved := store_url(url)).startswith("memory://"):
        raise UsageError("a memory:// store ends with its process; give a file's path or postgresql://…")
    return resolved


def open_store(url: str | os.PathLike[str] | None = None) -> Store:
    """The process's one connection to that store. It connects on first use."""
    resolved = store_url(url)
    with _opening:
        store = _open.get((os.getpid(), resolved))
        if store is None:
            store = _open[os.getpid(), resolved] = Store(database_at(resolved))
        return store


def database_at(url: str) -> Database:
    """A new connection to the store that `store_url` gave."""
    if not url.startswith("postgres"):
        return Sqlite(MEMORY if url.startswith("memory://") else url)
    try:
        from spendgate.budgets.store.postgres import Postgres
    except ImportError as error:
        raise UsageError('a PostgreSQL store needs its driver: pip install "psycopg[binary]"') from error
    return Postgres(url)


def before_fork() -> None:
    """Close every SQLite file. A child would take over SQLite's record of the locks on it, but not the locks.

    It would then wait for a transaction that never ends, or write to a log that its parent has deleted.
    """
    _opening.acquire()
    for (pid, _), store in list(_open.items()):
        if pid == os.getpid() and not store.database.remote and store.database.name != MEMORY:
            store.disconnect_until(_forking)


def after_fork() -> None:
    _forking.close()
    _opening.release()


def _close(database: Database, pid: int) -> None:
    if pid == os.getpid():  # A forked child must leave its parent's connection alone.
        database.close()


@atexit.register
def _flush_all() -> None:
    for (pid, _), store in list(_open.items()):
        if pid == os.getpid():
            with suppress(StoreError):
                store.flush()
