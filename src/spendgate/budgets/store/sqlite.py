"""The embedded database: a file, or memory."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from spendgate.budgets.store.database import Busy

MEMORY = ":memory:"
_PATIENCE_S = 15.0


class Sqlite:
    remote = False
    errors: tuple[type[Exception], ...] = (sqlite3.Error, OSError)

    def __init__(self, path: str, clock: Callable[[], float] = time.time) -> None:
        self.name = path
        self._clock = clock
        self._connection: sqlite3.Connection | None = None

    def begin(self, wait: bool) -> float:
        self._patiently("BEGIN IMMEDIATE", (), wait)
        return self._clock()

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        assert self._connection
        return self._connection.execute(sql, parameters).fetchall()

    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        assert self._connection
        self._connection.executemany(sql, rows)

    def commit(self) -> None:
        self.execute("COMMIT")

    def rollback(self) -> None:
        if self._connection:
            with suppress(sqlite3.Error):
                self._connection.rollback()

    def read(self, sql: str, parameters: Sequence[object]) -> tuple[float, list[Any]]:
        return self._clock(), self._patiently(sql, parameters, wait=True)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _patiently(self, sql: str, parameters: Sequence[object], wait: bool) -> list[Any]:
        # SQLite's own busy handler sleeps for up to 100 ms at a time, which starves a process under load.
        give_up = time.monotonic() + _PATIENCE_S
        while True:
            try:
                self._connection = self._connection or self._connect()
                return self._connection.execute(sql, parameters).fetchall()
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                    raise
            if not wait:
                raise Busy
            time.sleep(0.001)

    def _connect(self) -> sqlite3.Connection:
        if self.name != MEMORY:
            os.makedirs(os.path.dirname(self.name), mode=0o700, exist_ok=True)
        connection = sqlite3.connect(self.name, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = FULL")
            # A short log is soon overwritten in place, and syncing that is twice as fast as syncing a growing file.
            connection.execute("PRAGMA wal_autocheckpoint = 250")
        except sqlite3.Error:
            connection.close()
            raise
        return connection
