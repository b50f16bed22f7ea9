import os
import shutil
import subprocess
import sys

import pytest

from spendgate.errors import LedgerError
from spendgate.ledger import files


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "work" / "run.md"
    path.parent.mkdir()
    path.write_bytes(b"old")
    return path


def test_a_missing_file_reads_as_none(tmp_path):
    assert files.read(tmp_path / "absent.md") is None


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_only_a_regular_file_is_read(tmp_path, make):
    make(tmp_path / "odd")
    with pytest.raises(LedgerError, match="odd"):
        files.read(tmp_path / "odd")


def test_replacing_keeps_the_mode_and_leaves_nothing_else(path):
    path.chmod(0o640)
    files.replace(path, [b"ne", b"w"])
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o640)
    assert os.listdir(path.parent) == ["run.md"]


def test_a_failed_write_keeps_the_old_file(path):
    script = (
        "import resource, signal, sys; from spendgate.ledger import files;"
        "signal.signal(signal.SIGXFSZ, signal.SIG_IGN); resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10));"
        "files.replace(sys.argv[1], [b'x' * 100])"
    )
    done = subprocess.run([sys.executable, "-B", "-c", script, path], capture_output=True, text=True)
    assert f"LedgerError: cannot write {path}: File too large" in done.stderr
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", ["run.md"])


MEDDLING = {
    "deleted": lambda path: path.unlink(),
    "folder deleted": lambda path: shutil.rmtree(path.parent),
    "folder made a file": lambda path: (shutil.rmtree(path.parent), path.parent.write_text("x")),
    "read-only": lambda path: path.chmod(0o444),
    "unreadable": lambda path: path.chmod(0),
    "folder read-only": lambda path: path.parent.chmod(0o500),
    "folder closed": lambda path: path.parent.chmod(0),
    "symlink": lambda path: (path.unlink(), path.symlink_to("../other.txt")),
    "directory": lambda path: (path.unlink(), path.mkdir(), (path / "inside").write_text("x")),
}


@pytest.mark.parametrize("meddle", MEDDLING.values(), ids=MEDDLING)
def test_the_owner_writes_its_ledger_whatever_happened_to_its_place(path, meddle):
    other = path.parent.parent / "other.txt"
    other.write_text("not ours")
    claim = files.claim(path)
    meddle(path)
    files.replace(path, [b"new"])
    assert (path.read_bytes(), path.is_symlink(), other.read_text()) == (b"new", False, "not ours")
    with pytest.raises(LedgerError, match="live run"):
        files.claim(path)
    claim.release()


def test_one_run_owns_a_ledger_until_it_lets_go(path):
    claim = files.claim(path)
    with pytest.raises(LedgerError, match="belongs to a live run"):
        files.claim(path)
    with pytest.raises(LedgerError, match="belongs to a live run"), files.writing(path):
        pass
    claim.release()
    files.claim(path).release()
    assert os.listdir(path.parent) == ["run.md"]


def test_killing_the_owner_frees_the_ledger_though_its_child_lives(path):
    script = (
        "import subprocess, sys; from spendgate.ledger import files; files.claim(sys.argv[1]);"
        "child = subprocess.Popen(['cat'], close_fds=False); print(flush=True); child.wait()"
    )
    with subprocess.Popen([sys.executable, "-c", script, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        with pytest.raises(LedgerError):
            files.claim(path)
        owner.kill()
        owner.wait()
        files.claim(path).release()
