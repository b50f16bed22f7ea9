"""The capped program: a process group of its own that gets our signals and the terminal, and ends with the run."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

from spendgate.agent import orphans
from spendgate.agent.terminal import Terminal
from spendgate.errors import UsageError

GRACE_S = 2.0
_ASKED_GRACE_S = 10.0  # When it is somebody else who tells us to stop.
_ENDING = (signal.SIGTERM, signal.SIGHUP)
_PASSED_ON = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGWINCH, signal.SIGUSR1, signal.SIGUSR2, *_ENDING)
_END = 0  # Not a signal: `end` was called.

Spawn = Callable[[Callable[[], "subprocess.Popen[bytes]"]], "subprocess.Popen[bytes]"]
"""Calls a function that starts a process, perhaps on another thread."""


class Child:
    """Construct it, and call `wait`, on the main thread."""

    def __init__(self, argv: Sequence[str], environ: Mapping[str, str], spawn: Spawn) -> None:
        self.terminal = Terminal()
        self.interrupted = False  # Ctrl-C reached it alone, and ended it.
        self._events: SimpleQueue[int] = SimpleQueue()
        self._kill_at: float | None = None
        for number in (signal.SIGCHLD, *_PASSED_ON):
            if number == signal.SIGCHLD or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda received, _: self._events.put(received))
        orphans.adopt()
        try:
            self._process = spawn(lambda: subprocess.Popen(argv, env=environ, process_group=0, close_fds=False))
        except OSError as error:
            raise UsageError(f"cannot start {argv[0]!r}: {error.strerror}; check that it is a program") from None
        self.group = self._process.pid
        for number in (signal.SIGTTIN, signal.SIGTTOU):
            signal.signal(number, signal.SIG_IGN)
        # In a pipeline a pager may need the terminal, so there the child gets it only when it reaches for it.
        self._interactive = os.isatty(0) and os.isatty(1)
        if self._interactive:
            self._resume()

    def end(self) -> None:
        """From any thread: SIGTERM now, and SIGKILL after the grace."""
        self._events.put(_END)

    def wait(self, time_left: Callable[[], float | None]) -> tuple[int, bool]:
        """Until it and its group have ended. Returns its exit code, and whether the deadline ended it.

        `time_left` is asked twice a second, as a timer would not count the time that the machine spends asleep.
        """
        expired = False
        while (code := self._poll()) is None:
            now = time.monotonic()
            left_s = None if expired else time_left()
            deadline = None if left_s is None else now + left_s
            if left_s is not None and left_s <= 0:
                expired = True
                self._terminate(signal.SIGTERM, GRACE_S)
            if self._kill_at is not None and now >= self._kill_at:
                self._signal(signal.SIGKILL)
            due = min(moment for moment in (deadline, self._kill_at, now + 0.5) if moment is not None)
            with suppress(Empty):
                self._handle(self._events.get(timeout=max(0.005, due - now)))
        self.interrupted = code == -signal.SIGINT and self.terminal.lent
        self._end_group()
        self.terminal.take_back(tidy=code < 0 or expired)
        return (128 - code if code < 0 else code), expired

    def _handle(self, event: int) -> None:
        if event == _END:
            self._terminate(signal.SIGTERM, GRACE_S)
        elif event in _ENDING:
            self._terminate(event, _ASKED_GRACE_S)
        elif event != signal.SIGCHLD:
            self._signal(event)

    def _poll(self) -> int | None:
        orphans.reap(but=self.group)
        pid, status = os.waitpid(self.group, os.WNOHANG | os.WUNTRACED)
        if not pid:
            return None
        if os.WIFSTOPPED(status):
            self._stopped(os.WSTOPSIG(status))
            return None
        self._process.returncode = os.waitstatus_to_exitcode(status)
        return self._process.returncode

    def _stopped(self, number: int) -> None:
        if number in (signal.SIGTTIN, signal.SIGTTOU):
            self._interactive = True
            if self.terminal.lend(self.group):
                self._signal(signal.SIGCONT)
                return
        elif not (self.terminal.present and (number == signal.SIGTSTP or self.terminal.lent)):
            return  # No shell's job control is involved, and the deadline must still fire.
        self.terminal.take_back()
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        from spendgate.budgets.store.connections import between_transactions

        with between_transactions():
            os.killpg(0, signal.SIGTSTP)  # Returns on `fg` or `bg`.
        signal.signal(signal.SIGTSTP, handler)
        time.sleep(0.05)
        self._resume()

    def _resume(self) -> None:
        if self._interactive:
            self.terminal.lend(self.group)
        self._signal(signal.SIGCONT)

    def _terminate(self, number: int, grace_s: float) -> None:
        kill_at = time.monotonic() + grace_s
        if self._kill_at is None or kill_at < self._kill_at:
            self._kill_at = kill_at
            self._signal(number)
            self._signal(signal.SIGCONT)

    def _end_group(self) -> None:
        orphans.reap()
        self._terminate(signal.SIGTERM, GRACE_S)
        while self._kill_at and time.monotonic() < self._kill_at and self._signal(0):
            time.sleep(0.01)
            orphans.reap()
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> bool:
        try:
            os.killpg(self.group, number)
        except OSError:
            return False
        return True
