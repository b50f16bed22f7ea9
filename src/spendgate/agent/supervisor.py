"""One capped program from start to finish: its gateway, its process, and when to step in."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

from spendgate.agent.child import Child
from spendgate.agent.hide_keys import hide_from_children
from spendgate.agent.interception import Interception, NetworkOptions
from spendgate.agent.launch import launch
from spendgate.agent.owner import OwnerEvent, OwnerNotices
from spendgate.agent.watchdog import Watchdog
from spendgate.budgets.amounts import NOTHING
from spendgate.errors import BudgetExceeded, DeadlineExceeded
from spendgate.gate.events import LimitsChanged, Refused, StoppedUpstream
from spendgate.gateway.background import BackgroundGateway
from spendgate.providers.upstreams import Upstreams
from spendgate.runs.control import ControlSocket
from spendgate.runs.run import Run

if TYPE_CHECKING:
    from spendgate.metering.meter import Meter

RETRYING_S = 10.0
_RETRIES = 3  # Fewer refusals in a row may be side calls of an agent that is busy with something else.
_SETTLE_S = 5.0  # How long calls that the child left in flight may take to report their usage.


class Ending(NamedTuple):
    code: int  # The child's own.
    expired: bool
    ended_for_retrying: bool
    interrupted: bool


class Supervisor:
    def __init__(self, run: Run, tell: Callable[[str], None]) -> None:
        self._run = run
        self._tell = tell
        self._refusals = 0
        self._first_refusal = 0.0
        self._used = NOTHING  # By the last refusal.
        self._retrying = False

    def supervise(
        self,
        command: Sequence[str],
        upstreams: Upstreams,
        meter: "Meter",
        watchdog: Watchdog,
        network: NetworkOptions,
    ) -> Ending:
        run, token = self._run, f"sg-{os.urandom(24).hex()}"
        gateway = BackgroundGateway(run.budget, upstreams, meter, token)
        expired = False
        with ExitStack() as stack:
            stack.callback(lambda: gateway.stop(0 if expired else min(_SETTLE_S, run.budget.time_left() or _SETTLE_S)))
            interception = stack.enter_context(Interception(upstreams, gateway, network, self._tell, run.add_facts))
            own = upstreams.server.environ(os.environ) if upstreams.server else os.environ
            fenced, waits_at_cap = interception.fenced, run.budget.waits_at_cap
            launching = launch(command, own, upstreams, gateway.url, token, fenced=fenced, waits_at_cap=waits_at_cap)
            argv, environ, notes = stack.enter_context(launching)
            environ |= interception.variables(environ)
            for note in notes:
                self._tell(note)
            hide_from_children(_sensitive(environ, upstreams))
            self._child = child = Child(argv, environ | {"SPENDGATE_RUN": run.id}, interception.spawn)
            watchdog.watch(child.group)
            control = stack.enter_context(ControlSocket(run))
            run.budget.listen(self._hear, LimitsChanged | Refused | StoppedUpstream)
            run.budget.listen(notices := OwnerNotices(run, control, child.terminal, self._tell), OwnerEvent)
            notices.start()
            gateway.start(on_failure=child.end)
            code, expired = child.wait(run.budget.time_left)
        notices.close()
        run.set_facts(own_credentials=tuple(sorted(gateway.own_logins)), expired=expired)
        return Ending(code, expired, self._retrying, child.interrupted)

    def _hear(self, event: LimitsChanged | Refused | StoppedUpstream) -> None:
        if isinstance(event, LimitsChanged):
            self._refusals = 0
        elif _is_refusal(event):
            self._refused()

    def _refused(self) -> None:
        """A person at a terminal can read a refusal. Anything else that keeps retrying one is ended."""
        used = self._run.budget.spent._replace(model_calls=0)  # A call that the provider rejected is no progress.
        if used != self._used:
            self._refusals, self._used = 0, used
        self._refusals += 1
        if self._refusals == 1:
            self._first_refusal = time.monotonic()
        stuck = self._refusals >= _RETRIES and time.monotonic() - self._first_refusal >= RETRYING_S
        if stuck and not self._run.budget.holds and not os.isatty(0):
            self._retrying = True
            self._child.end()


def _is_refusal(event: Refused | StoppedUpstream) -> bool:
    if isinstance(event, StoppedUpstream):
        return not event.cut
    return isinstance(event.error, BudgetExceeded | DeadlineExceeded)


def _sensitive(child_environ: Mapping[str, str], upstreams: Upstreams) -> list[str]:
    """Our variables that are withheld from the child, are keys, or hold a copy of one."""
    secrets = [key for upstream in (*upstreams.values(), *upstreams.declared) for key in upstream.secrets]
    secrets += [upstreams.server.token] if upstreams.server else []
    return [
        name
        for name, value in os.environ.items()
        if name in upstreams.held_keys or name not in child_environ or any(secret in value for secret in secrets)
    ]
