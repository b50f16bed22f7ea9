"""A run whose stderr nobody reads."""

import fcntl
import os
import subprocess
import sys

from tests.gateway.live_run import eventually
from tests.shared.helpers import AGENT, SPENDGATE

# It holds the lock for as long as it lives.
LOCKS_AND_FILLS_STDERR = """
import fcntl, os, threading
fcntl.flock(lock := os.open("alive", os.O_CREAT), fcntl.LOCK_EX)
threading.Thread(target=os.write, args=(2, b"x" * 200_000)).start()
"""


def test_the_warning_at_80_percent_does_not_hold_up_the_deadline(provider, tmp_path):
    def has_ended():
        with open(tmp_path / "alive") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True

    flags = "--max-model-calls", "5", "--deadline", "6s"
    command = [*SPENDGATE, "run", *flags, "--", sys.executable, "-c", LOCKS_AND_FILLS_STDERR + AGENT, "4"]
    with subprocess.Popen(command, env=os.environ | provider.env, cwd=tmp_path, stderr=subprocess.PIPE) as run:
        try:
            eventually(lambda: len(provider.calls) == 4)
            eventually(has_ended)
        finally:
            said = run.communicate()[1]
    assert run.returncode == 124 and b"80% of max_model_calls" in said
