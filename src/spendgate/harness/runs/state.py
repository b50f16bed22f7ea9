"""Where runs are kept between a pause and its answer: in memory, or in SQLite for other processes."""

import json
import os
import sqlite3
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol

import msgspec

from spendgate.budgets.amounts import NOTHING, Amount, Limits
from spendgate.errors import ErrorInfo, StoreError
from spendgate.harness.runs.locks import FileRunLocks, RunLocks, locks_beside
from spendgate.harness.values import ApprovalRequest, Decision, Principal, RunResult, RunStatus, Usage

RECENT_RESULTS = 1000
SCHEMA_VERSION = 1

# Indexed, so that a list of approvals reads no ended run. An output can hold the same text, so matches are checked.
_MAY_BE_WAITING = """instr(saved, '"status": "awaiting_approval"') > 0"""


class Grant(msgspec.Struct):
    """What has been approved so far of the one call or output that a run waits on."""

    subject: str  # A digest of it as the runner supplies it.
    roles: tuple[str, ...] = ()
    edited_args: Any = None
    decision: Decision | None = None


class Attempt(msgspec.Struct):
    """What a run with an idempotency key shares with its retries."""

    input_digest: str
    first_run_id: str  # Begins the keys that its tools are given, so that a retry gives them the same ones.


class Progress(msgspec.Struct):
    """All that a run needs in order to go on, here or in another process."""

    run_id: str
    task: str | None
    limits: Limits
    started_at: datetime
    principal: Principal
    tenant: str
    attributes: dict[str, Any]
    ledger: str | None = None
    shared: tuple[str, ...] = ()
    blocks: tuple[str, ...] = ()  # The named budgets that stand for the blocks which it paused in.
    block_store: str | None = None  # Where they are: a file, or a server's name without its password.
    input: Any = None
    spent: Amount = NOTHING  # As the gate counts it, so with what the ledger began with.
    usage: Usage = Usage()
    nano_usd: int = 0
    cost_known: bool = True
    seconds_left: float | None = None
    repairs: int = 0
    checkpoint: Any = None
    grant: Grant | None = None
    standing: dict[str, Grant] = {}  # By tool, under `grant_scope: run`.
    answered: ApprovalRequest | None = None  # Set from the answer to it until the run next pauses or ends.
    late: bool = False  # That answer came after the request had expired.
    tags: dict[str, str] = {}
    attempt: Attempt | None = None
    on_behalf_of: tuple[str, ...] = ()  # The principals of the runs that this one was started inside.

    @property
    def requesters(self) -> tuple[str, ...]:
        return (self.principal.id, *self.on_behalf_of)

    @property
    def cost_usd(self) -> float | None:
        return self.nano_usd / 1e9 if self.nano_usd or self.cost_known else None


class Saved(msgspec.Struct):
    result: RunResult
    progress: Progress | None = None  # Dropped, conversation and all, when the run ends.
    attempt: Attempt | None = None
    retryable: bool = False  # Its idempotency key starts a new run.

    @property
    def running(self) -> bool:
        return self.result.status is RunStatus.RUNNING


class Runs(Protocol):
    """Saves and loads runs. Whoever executes a run holds its lock, which ends with the process."""

    def with_key(self, key: str) -> Saved | None:
        """The run that has this idempotency key."""

    def create(self, saved: Saved, key: str | None, replacing: str | None) -> bool:
        """Save a new run. Returns False, saving nothing, if its key belongs to any run but `replacing`."""

    def waiting(self) -> list[Saved]:
        """The runs that wait for an approval."""

    def try_lock(self, run_id: str) -> bool: ...

    def unlock(self, run_id: str) -> None: ...

    def save(self, saved: Saved, *, keep: bool = True) -> None: ...

    def load(self, run_id: str) -> Saved | None: ...


class MemoryRuns:
    """Keeps waiting runs and those that somebody may ask for again; of the rest, only the latest."""

    def __init__(self) -> None:
        self._runs: dict[str, Saved] = {}
        self._keys: dict[str, str] = {}
        self._locks = RunLocks()
        self._recent: deque[str] = deque()
        self._lock = threading.Lock()

    def with_key(self, key: str) -> Saved | None:
        with self._lock:
            return self._runs[self._keys[key]] if key in self._keys else None

    def create(self, saved: Saved, key: str | None, replacing: str | None) -> bool:
        with self._lock:
            if key:
                if self._keys.get(key) != replacing:
                    return False
                self._keys[key] = saved.result.run_id
            self._runs[saved.result.run_id] = saved
        return True

    def waiting(self) -> list[Saved]:
        return [saved for saved in self._runs.copy().values() if saved.result.approval]

    def try_lock(self, run_id: str) -> bool:
        return self._locks.try_lock(run_id)

    def unlock(self, run_id: str) -> None:
        self._locks.unlock(run_id)

    def save(self, saved: Saved, *, keep: bool = True) -> None:
        self._runs[saved.result.run_id] = saved
        if not keep:
            with self._lock:
                self._recent.append(saved.result.run_id)
                if len(self._recent) > RECENT_RESULTS:
                    del self._runs[self._recent.popleft()]

    def load(self, run_id: str) -> Saved | None:
        return self._runs.get(run_id)


class SqliteRuns:
    """One file can serve several harnesses; each sees only the runs of its own name."""

    def __init__(self, path: Path, harness: str) -> None:
        self.path = path
        self._harness = harness
        self._connections: dict[int, sqlite3.Connection] = {}
        self._lock = threading.Lock()

    def with_key(self, key: str) -> Saved | None:
        return next(iter(self._select("key = ?", key)), None)

    def create(self, saved: Saved, key: str | None, replacing: str | None) -> bool:
        row = self._harness, saved.result.run_id, key, _as_text(saved)
        with self._connect(synced=key is not None) as database, database:
            if replacing:
                database.execute("BEGIN IMMEDIATE")
                database.execute("UPDATE runs SET key = NULL WHERE id = ?", (replacing,))
            return database.execute("INSERT OR IGNORE INTO runs VALUES (?, ?, ?, ?)", row).rowcount == 1

    def waiting(self) -> list[Saved]:
        return [saved for saved in self._select(_MAY_BE_WAITING) if saved.result.approval]

    def try_lock(self, run_id: str) -> bool:
        with self._failing_clearly():
            return self._locks.try_lock(run_id)

    def unlock(self, run_id: str) -> None:
        self._locks.unlock(run_id)

    def save(self, saved: Saved, *, keep: bool = True) -> None:
        with self._connect(synced=keep) as database:
            database.execute("UPDATE runs SET saved = ? WHERE id = ?", (_as_text(saved), saved.result.run_id))
            if saved.progress is None and any(event.source == "harness.approvals" for event in saved.result.trace):
                database.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # Or the conversation would live on in the log.

    def load(self, run_id: str) -> Saved | None:
        return next(iter(self._select("id = ?", run_id)), None)

    def _select(self, condition: str, *values: str) -> list[Saved]:
        with self._connect() as database:
            query = f"SELECT saved FROM runs WHERE harness = ? AND {condition}"
            rows = database.execute(query, (self._harness, *values)).fetchall()
        return [_from_text(text) for (text,) in rows]

    @property
    def _locks(self) -> FileRunLocks:
        return locks_beside(self.path)

    @contextmanager
    def _connect(self, *, synced: bool = False) -> Iterator[sqlite3.Connection]:
        """What is not `synced` outlives the process, though perhaps not a power cut."""
        with self._lock, self._failing_clearly():
            if (database := self._connections.get(os.getpid())) is None:  # A fork must not use its parent's.
                database = self._connections[os.getpid()] = self._open()
            database.execute(f"PRAGMA synchronous = {'FULL' if synced else 'NORMAL'}")
            yield database

    def _open(self) -> sqlite3.Connection:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self.path.exists():
            self.path.touch(0o600)  # A waiting run's conversation is in it.
        database = sqlite3.connect(self.path, timeout=10, isolation_level=None, check_same_thread=False)
        if database.execute("PRAGMA user_version").fetchone()[0] > SCHEMA_VERSION:
            raise StoreError(f"{self.path} was written by a newer spendgate; upgrade this one")
        with suppress(sqlite3.OperationalError):  # Another process is setting the same mode.
            database.execute("PRAGMA journal_mode = WAL")
        database.executescript(f"""
            PRAGMA secure_delete = ON;
            BEGIN IMMEDIATE;
            CREATE TABLE IF NOT EXISTS runs (
                harness TEXT NOT NULL, id TEXT PRIMARY KEY, key TEXT, saved TEXT NOT NULL, UNIQUE (harness, key)
            );
            CREATE INDEX IF NOT EXISTS waiting_runs ON runs (harness) WHERE {_MAY_BE_WAITING};
            PRAGMA user_version = {SCHEMA_VERSION};
            COMMIT;
        """)
        return database

    @contextmanager
    def _failing_clearly(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"can't keep runs in {self.path}: {error}; check state.path") from error


def _as_text(saved: Saved) -> str:
    return json.dumps(msgspec.to_builtins(saved, enc_hook=_encode))


def _from_text(text: str) -> Saved:
    return msgspec.convert(json.loads(text), Saved, dec_hook=lambda _, fields: ErrorInfo(**fields))


def _encode(value: object) -> object:
    return vars(value) if isinstance(value, ErrorInfo) else repr(value)
