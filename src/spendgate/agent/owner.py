"""Tells a run's owner that a limit is near or reached, and the command that raises it. The agent is never told."""

import shlex
import threading
from collections.abc import Callable

from spendgate.agent.terminal import Terminal
from spendgate.alerts import configured_alerter
from spendgate.budgets.amounts import Limit, limit_flag, suggested_cap
from spendgate.errors import BudgetExceeded
from spendgate.gate.events import LimitsChanged, Refused, WaitingAtCap
from spendgate.ledger.facts import BindingLimit
from spendgate.runs.control import ControlSocket
from spendgate.runs.run import Run

_WARN_AT = 0.8
_CHECK_S = 0.5
_PINNED = ", as this run found it"

OwnerEvent = WaitingAtCap | Refused | LimitsChanged


class OwnerNotices:
    """A listener. Each notice is given once, and again after a raise."""

    def __init__(self, run: Run, control: ControlSocket, terminal: Terminal, tell: Callable[[str], None]) -> None:
        self._run = run
        self._control = control
        self._terminal = terminal
        self._tell = tell
        self._given: dict[str, object] = {}
        self._has_ended = threading.Event()
        # A thread of its own, as a full stderr must not hold up the deadline.
        self._watcher = threading.Thread(target=self._watch, name="spendgate-owner", daemon=True)

    def start(self) -> None:
        self._watcher.start()

    def close(self) -> None:
        self._has_ended.set()
        self._watcher.join()
        self._warn_if_near()

    def __call__(self, event: OwnerEvent) -> None:
        if isinstance(event, WaitingAtCap | Refused):
            self._warn_if_near()  # So that the notices come in order.
        if isinstance(event, WaitingAtCap) and self._is_first("waiting"):
            notice = f"calls are waiting: {event.error.message}. To go on: {self._command(event.error)}"
            self._show(notice, f"spendgate is waiting. To go on: {self._command(event.error)}")
            if alerter := configured_alerter():
                run = self._run
                alerter.send("waiting", f"in the run {run.id}, {notice}", run=run.id, tags=dict(run.budget.tags))
        elif isinstance(event, Refused) and (command := self._command(event.error)) and self._is_first("refused"):
            notice = f"a call was refused. While this run is live, another shell can give it more: {command}"
            self._show(notice, f"spendgate refused a call. For more: {command}")
        elif isinstance(event, LimitsChanged):
            self._given.clear()
            self._terminal.restore_title()

    def _watch(self) -> None:
        """Not on each settlement, as other runs too can bring a shared budget near its cap."""
        while not self._has_ended.wait(_CHECK_S):
            self._warn_if_near()

    def _warn_if_near(self) -> None:
        budget = self._run.budget
        if (left := budget.left()) and left.cap and left.share_spent >= _WARN_AT and self._is_first("near"):
            limit, whose = left.limit, "" if left.budget == budget.name else f" of {left.budget!r}"
            notice = f"80% of {limit.setting}{whose} is used: {limit.text(left.spent)} of {limit.text(left.cap)}"
            if not self._terminal.full_screen:
                code = None if self._has_ended.is_set() else self._control.code
                self._tell(notice + (f"; a raise needs --code {code}" if code else ""))

    def _is_first(self, kind: str) -> bool:
        asker = object()  # Two threads may ask at once.
        return self._given.setdefault(kind, asker) is asker

    def _show(self, line: str, short: str) -> None:
        if self._terminal.full_screen:
            self._terminal.notify(short)
        else:
            self._tell(line)

    def _command(self, error: Exception) -> str | None:
        """None if no raise would help."""
        if not isinstance(error, BudgetExceeded) or error.code == "unmeterable":
            return None
        budget, bound = self._run.budget, BindingLimit.of(error.details, self._run.budget.name)
        command = f"spendgate raise {self._run.id}" + (f" --code {code}" if (code := self._control.code) else "")
        cap = bound.cap or 0
        if bound.limit == "stop_at_usd":
            own_cap, new_stop = budget.caps.nano_usd, suggested_cap(Limit.USD, cap, budget.spent.nano_usd + 1)
            stop_flag = limit_flag(Limit.USD, new_stop).replace("--max", "--stop-at")
            return f"{command} {stop_flag}" + (f" {limit_flag(Limit.USD, own_cap + new_stop - cap)}" if own_cap else "")
        if (limit := next((each for each in Limit if each.setting == bound.limit), None)) is None:
            return None
        flag = limit_flag(limit, suggested_cap(limit, cap, cap + (bound.needed or 0) - (bound.left or 0)))
        if bound.budget.endswith(_PINNED):
            return command
        if bound.budget:
            return f"spendgate budget set {shlex.quote(bound.budget)} {flag} && {command}"
        return f"{command} {flag}"
