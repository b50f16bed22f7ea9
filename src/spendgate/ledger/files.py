"""A ledger on disk: read whole, replaced whole, and owned by one live run or one writer at a time."""

import fcntl
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from spendgate.errors import LedgerError
from spendgate.ledger.locks import FileLock, beside
from spendgate.vmark import MAX_BYTES
from spendgate.vmark.table import MAX_CELLS

StrPath = str | os.PathLike[str]

_FULL = 0.9  # Of what can be read. The rest is for calls that were admitted and are not yet recorded.

_claims: set["Claim"] = set()


class SizeLimit(NamedTuple):
    """How large a ledger can grow and still be read."""

    name: str
    columns: int  # Of its table of calls.

    def share_used(self, size_bytes: int, rows: int) -> float:
        return max(size_bytes / MAX_BYTES, (rows + 2) * (self.columns + 1) / MAX_CELLS)

    def why_full(self, size_bytes: int, rows: int) -> str | None:
        if self.share_used(size_bytes, rows) < _FULL:
            return None
        return (
            f"{self.name} is full: it is near the most that can be read, {MAX_BYTES >> 20} MB or {MAX_CELLS:,} cells; "
            "start a new ledger"
        )


def read(path: StrPath) -> bytes | None:
    """The file's bytes, or None if there is no such file."""
    try:
        # Without O_NONBLOCK a named pipe would hang the open.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise LedgerError(f"cannot use {path} as a ledger: it is not a regular file")
            if status.st_size > MAX_BYTES:
                raise LedgerError(f"{path} is larger than {MAX_BYTES >> 20} MB; start a new ledger")
            return file.read()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise LedgerError(f"cannot read {path}: {error.strerror}") from None


def replace(path: StrPath, chunks: Iterable[bytes]) -> None:
    """Put these bytes at `path`, all or nothing, whatever is there now. The caller holds the ledger's claim."""
    path, chunks = os.fspath(path), list(chunks)
    owner = next((claim for claim in list(_claims) if claim.path == os.path.abspath(path)), None)
    try:
        try:
            _swap_in(path, chunks)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
            _clear_the_way(os.path.abspath(path), owned=owner is not None and owner.is_run)
            _swap_in(path, chunks)
        if owner:
            owner.replaced(chunks)
    except OSError as error:
        raise LedgerError(f"cannot write {path}: {error.strerror}") from None


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, that leaves the data in the drive's cache.
        with suppress(OSError):  # Network file systems do not offer it.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _swap_in(path: str, chunks: Iterable[bytes]) -> None:
    draft = beside(path, "new")  # A fixed name, so that the next write clears away what a crash left.
    with suppress(FileNotFoundError):
        os.unlink(draft)
    try:
        with open(draft, "xb") as file:
            with suppress(FileNotFoundError):
                if stat.S_ISREG(mode := os.lstat(path).st_mode):
                    os.fchmod(file.fileno(), stat.S_IMODE(mode) | stat.S_IRUSR)
            file.writelines(chunks)
            file.flush()
            _sync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise
    folder = os.open(os.path.dirname(path) or ".", os.O_RDONLY)
    try:
        _sync(folder)
    finally:
        os.close(folder)


def _clear_the_way(path: str, *, owned: bool) -> None:
    """Undo what a child may have done to the ledger's place. What it put there is moved aside, never deleted."""
    folder = os.path.dirname(path)
    parent = folder
    while not os.path.lexists(parent):
        parent = os.path.dirname(parent)
    # Only a live run may have lost its place. To anyone else a read-only folder or a file in the way means no.
    if owned and not os.path.isdir(parent):
        _move_aside(parent)
    os.makedirs(folder, exist_ok=True)
    if owned and not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        os.chmod(folder, stat.S_IMODE(os.stat(folder).st_mode) | stat.S_IRWXU)
    for place in (path, beside(path, "new")):
        if os.path.isdir(place) and not os.path.islink(place):
            _move_aside(place)


def _move_aside(path: str) -> None:
    try:
        os.rmdir(path)
    except OSError:
        os.rename(path, f"{path}.displaced-{os.urandom(4).hex()}")


class Claim:
    """Ownership of a ledger, by a live run or for one write.

    If the file has other names, by hard links, they are locked with it, get every write, and stay linked to it.
    """

    def __init__(self, path: str, *, is_run: bool, inherited: FileLock | None = None) -> None:
        self.path = path
        self.is_run = is_run
        self._lock = inherited or FileLock.take_from_run(beside(path, "run"))
        self._links: FileLock | None = None
        self._links_are_current = False
        _claims.add(self)
        try:
            self._lock_links(beside(path, "link"), is_inherited=inherited is not None)
        except BaseException:
            self.release()
            raise

    @property
    def descriptor(self) -> int:
        """A process that inherits this keeps the claim."""
        return self._lock.descriptor

    @property
    def is_in_place(self) -> bool:
        return self._lock.is_in_place()

    @property
    def is_held(self) -> bool:
        return self in _claims

    def replaced(self, chunks: list[bytes]) -> None:
        """After each write. Locks afresh if the child has deleted the lock file, as `git clean` would."""
        if not self.is_in_place:
            with suppress(OSError):
                lost, self._lock = self._lock, FileLock.take(self._lock.path, wait=False)
                lost.release()
        if self._links:
            self._links_are_current = False
            with open(self._links.descriptor, "wb", closefd=False) as file:
                file.seek(0)
                file.writelines(chunks)
                file.truncate()
                _sync(file.fileno())
            self._links_are_current = True

    def release(self) -> None:
        if self.is_held:
            _claims.remove(self)
            if self._links:
                if self._links_are_current and self._links.is_in_place():
                    with suppress(OSError):
                        os.replace(self._links.path, self.path)
                self._links.release()
            self._lock.release()

    def _lock_links(self, link: str, *, is_inherited: bool) -> None:
        if _has_other_names(link) and (is_inherited or read(link) == read(self.path)):  # A crash has parted them.
            self._links, self._links_are_current = FileLock.take(link, wait=False), not is_inherited
            return
        with suppress(FileNotFoundError):
            os.unlink(link)
        if _has_other_names(self.path):
            os.link(self.path, link)
            try:
                self._links = FileLock.take(link, wait=False)
            except OSError:
                os.unlink(link)
                raise


def _has_other_names(path: str) -> bool:
    return os.path.isfile(path) and os.stat(path).st_nlink > 1


def claim(path: StrPath) -> Claim:
    """Own the ledger for a run, until `release`. Read it only afterwards."""
    with suppress(OSError):  # If this fails, so does the lock, with the better message.
        os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    with _turn(path):
        return Claim(os.path.abspath(path), is_run=True)


@contextmanager
def inherited_claim(path: str, descriptor: int) -> Iterator[bool]:
    """For a dead run's watchdog. Yields whether the file is still that run's to overwrite.

    It is if the run's lock has held all along, or else if nobody has written the file since that lock was marked.
    """
    lock = FileLock(beside(path, "run"), descriptor)
    was_kept = lock.is_in_place()
    held = Claim(path, is_run=True, inherited=lock) if was_kept else claim(path)
    try:
        yield was_kept or not os.path.lexists(path) or os.lstat(path).st_ctime_ns <= os.fstat(descriptor).st_mtime_ns
    finally:
        held.release()


@contextmanager
def writing(path: StrPath) -> Iterator[str]:
    """One read-and-replace of the real path that this yields.

    It waits for others of its kind, and refuses a ledger that a live run owns.
    """
    place = os.path.realpath(path)
    with _turn(place):
        held = Claim(place, is_run=False)
        try:
            if os.path.exists(place) and not os.access(place, os.W_OK):
                raise LedgerError(f"cannot write {path}: it is read-only")
            yield place
        finally:
            held.release()


@contextmanager
def _turn(path: StrPath) -> Iterator[None]:
    try:
        lock = FileLock.take(beside(os.fspath(path), "lock"), wait=True)
        try:
            yield
        finally:
            lock.release()
    except BlockingIOError:
        raise LedgerError(f"{path} belongs to a live run; wait for it to end, or use another ledger") from None
    except OSError as error:
        raise LedgerError(f"cannot write {path}: {error.strerror}") from None
