"""A ledger on disk: read whole, replaced whole, and owned by one live run or one writer at a time."""

import fcntl
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from spendgate.errors import LedgerError
from spendgate.vmark import MAX_BYTES

StrPath = str | os.PathLike[str]

_claims: set["Claim"] = set()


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
            _clear_the_way(os.path.abspath(path), owned=owner is not None)
            _swap_in(path, chunks)
    except OSError as error:
        raise LedgerError(f"cannot write {path}: {error.strerror}") from None
    if owner:
        owner.renew()


def _beside(path: str, suffix: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.{suffix}")


def _swap_in(path: str, chunks: Iterable[bytes]) -> None:
    draft = _beside(path, "new")  # A fixed name, so that the next write clears away what a crash left.
    with suppress(FileNotFoundError):
        os.unlink(draft)
    try:
        with open(draft, "xb") as file:
            with suppress(FileNotFoundError):
                if stat.S_ISREG(mode := os.lstat(path).st_mode):
                    os.fchmod(file.fileno(), stat.S_IMODE(mode) | stat.S_IRUSR)
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise
    folder = os.open(os.path.dirname(path) or ".", os.O_RDONLY)
    try:
        os.fsync(folder)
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
    for place in (path, _beside(path, "new")):
        if os.path.isdir(place) and not os.path.islink(place):
            _move_aside(place)


def _move_aside(path: str) -> None:
    try:
        os.rmdir(path)
    except OSError:
        os.rename(path, f"{path}.displaced-{os.urandom(4).hex()}")


class Claim:
    """A live run's ownership of a ledger: a lock on a file beside it, which the system frees if the run dies."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._lock = _Lock(_beside(path, "run"), wait=False)
        _claims.add(self)

    def renew(self) -> None:
        """Lock afresh if the child has deleted the lock file, as `git clean` would."""
        if not self._lock.is_in_place():
            with suppress(OSError):
                lost, self._lock = self._lock, _Lock(self._lock.path, wait=False)
                lost.release()

    def release(self) -> None:
        if self in _claims:
            _claims.remove(self)
            self._lock.release()


def claim(path: StrPath) -> Claim:
    """Own the ledger until `release`. Read it only afterwards."""
    with suppress(OSError):  # If this fails, so does the lock, with the better message.
        os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    with _turn(path):
        return Claim(os.path.abspath(path))


@contextmanager
def writing(path: StrPath) -> Iterator[str]:
    """One read-and-replace of the real path that this yields.

    It waits for others of its kind, and refuses a ledger that a live run owns.
    """
    place = os.path.realpath(path)
    with _turn(place):
        Claim(place).release()
        if os.path.exists(place) and not os.access(place, os.W_OK):
            raise LedgerError(f"cannot write {path}: it is read-only")
        yield place


@contextmanager
def _turn(path: StrPath) -> Iterator[None]:
    try:
        lock = _Lock(_beside(os.fspath(path), "lock"), wait=True)
        try:
            yield
        finally:
            lock.release()
    except BlockingIOError:
        raise LedgerError(f"{path} belongs to a live run; wait for it to end, or use another ledger") from None
    except OSError as error:
        raise LedgerError(f"cannot write {path}: {error.strerror}") from None


class _Lock:
    """An exclusive lock on a file that exists only while it is held. The ledger's own inode changes at each write."""

    def __init__(self, path: str, *, wait: bool) -> None:
        self.path = path
        while True:
            self._descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BaseException:
                os.close(self._descriptor)
                raise
            if self.is_in_place():
                return
            os.close(self._descriptor)  # Its last holder removed it while we waited.

    def is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._descriptor), os.lstat(self.path))
        except OSError:
            return False

    def release(self) -> None:
        if self.is_in_place():
            with suppress(OSError):
                os.unlink(self.path)
        os.close(self._descriptor)
