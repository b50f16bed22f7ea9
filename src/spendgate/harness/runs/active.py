"""The state of a run while it executes: its spend, its trace and its hooks."""

import asyncio
from collections.abc import Callable, MutableSequence
from functools import cached_property
from typing import Any, Literal

from spendgate.budgets.records import Entry
from spendgate.errors import BudgetExceeded, DeadlineExceeded, SpendgateError, Unmeterable
from spendgate.gate.budget import Budget, Hold
from spendgate.gate.events import Held, Settled
from spendgate.gate.gate import GATE
from spendgate.harness.app import App
from spendgate.harness.clock import Clock
from spendgate.harness.hooks.events import STRENGTH, Block, Continue, HookAnswer
from spendgate.harness.hooks.middleware import CONTINUE, interruption
from spendgate.harness.runs import accounts
from spendgate.harness.runs.envelope import Envelope
from spendgate.harness.runs.state import Progress
from spendgate.harness.tasks.task import Task
from spendgate.harness.values import ApprovalRequest, ModelResponse, RunResult, TraceEvent, as_data
from spendgate.runs.run import Run

BUDGET = "harness.budget"
_NOTHING_YET = object()
_OUTCOMES = {kind: kind.__name__.lower() for kind in STRENGTH}


class ActiveRun:
    def __init__(self, app: App, task: Task, progress: Progress, run: Run, clock: Clock) -> None:
        self.app, self.task, self.progress, self.run, self.clock = app, task, progress, run, clock
        self.run_id = progress.run_id
        self.envelope = Envelope(progress, task, run.budget, clock)
        self.trace: MutableSequence[TraceEvent] = []
        self.budget = run.budget
        self.budget.listen(self._hear, Held | Settled)
        self._in_flight: set[Hold] = set()
        self.checkpoint: Any = None  # A resumable runner keeps its JSON state here, and gets it back as `resume`.
        self.can_wait = False
        self.keep = False  # Somebody may ask for its result later.
        self.abandoned = False  # Its caller was cancelled, as when a web client disconnects.
        self.worker: asyncio.Task[Any] | None = None
        self.result: RunResult | None = None  # Of a session, once its block has ended.
        self.waiting_for: ApprovalRequest | None = None
        self.accepted: Any = _NOTHING_YET
        self.cut: BudgetExceeded | None = None  # Why a reply was cut short.

    def _hear(self, event: Held | Settled) -> None:
        if isinstance(event, Held) and not event.hold.entry:
            self._in_flight.add(event.hold)
        elif isinstance(event, Settled):
            self._tally(event.hold)

    def stop_tallying(self) -> None:
        """Calls that are still in flight count at their whole hold."""
        self.budget.stop_listening(self._hear)
        for hold in self._in_flight.copy():
            self._tally(hold)

    def _tally(self, hold: Hold) -> None:
        with GATE.lock:
            if hold in self._in_flight:
                self._in_flight.remove(hold)
                if (entry := hold.entry or hold.worst).state != "unsent":
                    self._add(entry)

    def _add(self, entry: Entry) -> None:
        accounts.add_spend(self.progress, *accounts.usage_of(entry))
        if entry.unpriced and entry.state != "rejected" and not any(line.fee_nano for line in entry.lines):
            self.progress.cost_known = False

    @cached_property
    def client_budget(self) -> Budget:
        """What instrumented clients spend from. Each of their calls leaves its usage in the trace."""

        def note(event: Settled) -> None:
            if (entry := event.entry).state != "unsent":
                if entry.model_calls:
                    self.note_usage(entry, None)
                if entry.cut:
                    self.cut = accounts.cut_short(self.budget.caps.nano_usd is not None, entry.step, entry.lowered_to)

        budget = Budget(self.budget.name, parents=[self.budget])
        budget.listen(note, Settled)
        return budget

    def note_usage(self, entry: Entry, response: ModelResponse | None) -> ModelResponse:
        """Returns the response with the usage and cost that were charged for it."""
        usage, nano_usd = accounts.usage_of(entry)
        reported = entry.lines[0].fee_nano or (response and response.cost_usd is not None)
        source = "provider" if reported else "unknown" if entry.unpriced else "prices"
        cost_usd = None if source == "unknown" else nano_usd / 1e9
        details: dict[str, object] = {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
        details["cost_source"] = "hold" if entry.state == "assumed" and cost_usd is not None else source
        if cost_usd is not None:
            details["cost_usd"] = cost_usd
        self.log("note", BUDGET, "model.after", None, "model usage", None, details)
        return (response or ModelResponse()).replace(usage=usage, cost_usd=cost_usd)

    def log(
        self,
        kind: Literal["hook", "outcome", "failure", "note"],
        source: str,
        hook: str | None,
        outcome: str | None = None,
        reason: str | None = None,
        code: str | None = None,
        details: dict[str, Any] | None = None,
        band: str | None = None,
        modified: bool = False,
    ) -> None:
        trace, at = self.trace, self.clock.now()
        trace.append(
            TraceEvent(len(trace), at, kind, source, hook, outcome, reason, code, details or {}, band, modified)
        )

    def check_deadline(self) -> None:
        if (time_left := self.budget.time_left()) is not None and time_left <= 0:
            raise self.budget.expiry()

    async def fire(
        self, hook: str, event: Any, rules: Callable[[Any], list[HookAnswer]] | None = None
    ) -> tuple[Any, list[HookAnswer]]:
        """Run a hook's middleware. Returns the event as they left it, and their objections, strongest first."""
        if hook not in ("run.error", "run.end"):
            self.check_deadline()
        objections: list[HookAnswer] = []
        if not (chain := self.app.chains[hook]) and not rules:
            self.log("hook", "harness", hook, "continue")
            return event, objections
        original = event
        for installed in chain:
            answer, failure = await installed.ask(event, self.envelope)
            modified = isinstance(answer, Continue) and answer.modified is not None
            told = failure or answer
            outcome = _OUTCOMES[type(answer)]
            reason, code = getattr(told, "reason", None), getattr(told, "code", None)
            source, band = installed.source, installed.band
            self.log("failure" if failure else "outcome", source, hook, outcome, reason, code, None, band, modified)
            if isinstance(answer, Continue):
                event = answer.modified if modified else event
                continue
            objections.append(answer)
            if isinstance(answer, Block):
                break
        else:
            objections += rules(event) if rules else ()
        if len(objections) > 1:
            objections.sort(key=lambda answer: -STRENGTH[type(answer)])
        outcome = _OUTCOMES[type(objections[0] if objections else CONTINUE)]
        self.log("hook", "harness", hook, outcome, modified=event is not original)
        return event, objections

    async def insist(self, hook: str, event: Any) -> Any:
        """Fire a hook at which any objection ends the run."""
        event, objections = await self.fire(hook, event)
        if objections:
            raise interruption(hook, objections[0])
        return event

    def stop(self, refusal: BudgetExceeded, hook: str) -> SpendgateError:
        """Note a refusal in the trace, and return the error that ends the run."""
        if isinstance(refusal, Unmeterable):
            self.log("note", BUDGET, hook, "block", refusal.message, refusal.code)
            return Unmeterable(refusal.message, {"hook": hook, "code": refusal.code})
        error = accounts.as_block(refusal, self.budget, hook)
        self.log("note", BUDGET, hook, "block", error.message, "budget_exceeded", as_data(refusal.details))
        return error

    def expired(self) -> DeadlineExceeded:
        error = DeadlineExceeded("the run passed its deadline")
        self.log("note", BUDGET, None, "block", error.message, error.code)
        return error
