"""Starting, pausing, answering and recovering runs, and saving their state at each step."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from spendgate.budgets.store.url import Location
from spendgate.clients.current import CURRENT, current_budgets
from spendgate.clients.off_loop import off_loop
from spendgate.errors import InternalError, NotFound, PolicyDenied, SpendgateError, ValidationFailed
from spendgate.gate.budget import Budget
from spendgate.gate.gate import GATE
from spendgate.harness.app import App
from spendgate.harness.clock import Clock
from spendgate.harness.runs import accounts, approvals, lifecycle
from spendgate.harness.runs.context import ACTIVE, RunContext
from spendgate.harness.runs.idempotency import KeyedRequest
from spendgate.harness.runs.lifecycle import RunEnding
from spendgate.harness.runs.requests import as_principal
from spendgate.harness.runs.state import MemoryRuns, Progress, Runs, Saved, SqliteRuns
from spendgate.harness.threads import call_app
from spendgate.harness.values import (
    ApprovalRequest,
    Decision,
    Principal,
    RunResult,
    RunStatus,
    Usage,
)
from spendgate.runs import sharing

POLL_S = 0.02

_log = logging.getLogger("spendgate")

T = TypeVar("T")


class _FailedToPause(NamedTuple):
    ctx: RunContext
    ending: RunEnding


class Engine:
    def __init__(self, app: App, clock: Clock, store: Location | None) -> None:
        self.app, self.clock = app, clock
        state = app.spec.state
        path = Path(state.path).expanduser().resolve()
        self._runs: Runs = SqliteRuns(path, app.spec.metadata.name) if state.use == "sqlite" else MemoryRuns()
        self._store = store
        self._live: dict[str, RunContext] = {}
        self._paused_in: dict[str, list[Budget]] = {}  # The budgets that a waiting run was started inside.

    def context(self, progress: Progress, parents: Sequence[Budget], *, durable: bool = True) -> RunContext:
        if progress.task not in self.app.tasks:
            raise NotFound(f"the run belongs to the task {progress.task!r}, which this spec no longer has")
        run = accounts.open_budget(progress, parents, self._store, self._runs if durable else None, self.clock)
        run.budget.prices, run.budget.models = self.app.effective.prices, self.app.effective.allowed_models
        return RunContext(self.app, self.app.tasks[progress.task], progress, run, self.clock)

    async def open(self, progress: Progress) -> RunContext:
        """A new run, locked and saved."""
        ctx = await self._with_storage(progress, partial(self._create, progress, None, None))
        assert ctx
        return ctx

    async def open_once(self, request: KeyedRequest) -> RunContext | str:
        """The id of the run that has this idempotency key; or a new run, if there is none or that one failed."""
        return await self._with_storage(request.progress, partial(self._find_or_create, request))

    async def _with_storage(self, progress: Progress | None, work: Callable[[], T]) -> T:
        """Do work that may wait for a file or a store. A run that it opens is ended if the caller is cancelled."""
        named = progress and (progress.ledger or progress.shared or progress.blocks)
        if (
            isinstance(self._runs, SqliteRuns)
            or self._store
            or named
            or any(b.store_of_holds() for b in current_budgets())
        ):
            return await off_loop(work, undo=self._abandon)
        return work()

    def _abandon(self, left_open: object) -> None:
        if isinstance(left_open, RunContext):
            left_open.abandoned = True
            lifecycle.seal(left_open)
            self._save_and_close(left_open, lifecycle.CANCELLED)
        elif isinstance(left_open, _FailedToPause):
            self._save_and_close(*left_open)

    def _find_or_create(self, request: KeyedRequest) -> RunContext | str:
        while not (earlier := request.earlier_run(self._runs)) or earlier.retryable:
            progress = msgspec.structs.replace(request.progress, attempt=request.next_attempt(earlier))
            if ctx := self._create(progress, request.stored_key, earlier.result.run_id if earlier else None):
                return ctx
        return earlier.result.run_id

    def _create(self, progress: Progress, key: str | None, replacing: str | None) -> RunContext | None:
        """Returns None if another run has just taken the key."""
        self._runs.try_lock(progress.run_id)
        ctx = None
        try:
            ctx = self.context(progress, current_budgets())
            progress.spent, ctx.keep = ctx.budget.spent, bool(key)
            if self._runs.create(lifecycle.snapshot(ctx, RunStatus.RUNNING), key, replacing):
                self._live[progress.run_id] = ctx
            return self._live.get(progress.run_id)
        finally:
            if progress.run_id not in self._live:
                self._runs.unlock(progress.run_id)
                if ctx:
                    ctx.run.close()

    async def drive(self, ctx: RunContext, work: Coroutine[Any, Any, Any]) -> RunResult:
        """Do the work of an open run until it ends or pauses."""
        ending = lifecycle.CANCELLED
        try:
            ending = await lifecycle.supervise(ctx, work)
        except asyncio.CancelledError:
            ctx.abandoned = True
            raise
        finally:
            result = await self.conclude(ctx, ending)
        return await self._announce(result) if result.approval and self.app.on_approval else result

    async def conclude(self, ctx: RunContext, ending: RunEnding) -> RunResult:
        lifecycle.seal(ctx)
        if ending.status is RunStatus.AWAITING_APPROVAL:
            paused = await self._with_storage(ctx.progress, partial(self._pause, ctx))
            if isinstance(paused, RunResult):
                return paused
            ending = paused.ending
        try:
            ending = await lifecycle.fire_last_hooks(ctx, ending)
        finally:
            result = await self._with_storage(ctx.progress, partial(self._save_and_close, ctx, ending))
        return result

    def _pause(self, ctx: RunContext) -> RunResult | _FailedToPause:
        ending = lifecycle.pause(ctx, self._runs)
        return _FailedToPause(ctx, ending) if ending.status.final else self._save_and_close(ctx, ending)

    def _save_and_close(self, ctx: RunContext, ending: RunEnding) -> RunResult:
        """The result is saved ahead of the journal's removal, so that a crash between the two forgets nothing."""
        saved, still_needed = lifecycle.snapshot(ctx, *ending), True
        try:
            self._runs.save(saved, keep=ctx.keep or not ending.status.final)
            still_needed = not ending.status.final
            if still_needed and (outer := accounts.enclosing(ctx.budget)):
                self._paused_in[ctx.run_id] = outer
                accounts.HAVE_PAUSED_RUNS.update(ctx.budget.chain[1:])
        finally:
            try:
                ctx.run.close(keep=still_needed)
            finally:
                self._live.pop(ctx.run_id, None)
                self._runs.unlock(ctx.run_id)
        return saved.result

    async def _announce(self, result: RunResult) -> RunResult:
        """Tell `approvals.handler`, which may answer at once. Whatever goes wrong there, the request stays open."""
        assert result.approval
        try:
            answer = await call_app(self.app.on_approval, result.approval)
        except Exception:
            _log.exception("approvals.handler failed; %s is still waiting", result.run_id)
            return result
        if not isinstance(answer, Decision):
            return result
        try:
            return await self.answer(result.run_id, result.approval.approval_id, answer)
        except (PolicyDenied, ValidationFailed) as error:
            _log.error("approvals.handler's answer was refused, so %s is still waiting: %s", result.run_id, error)
            return result

    def pending_approvals(self, tenant: str | None, approver: Principal | None) -> list[ApprovalRequest]:
        found = [
            request
            for saved in self._runs.waiting()
            if (request := saved.result.approval) and (progress := saved.progress)
            if tenant in (None, progress.tenant)
            if approver is None or not approvals.cannot_approve(request, approver, progress)
        ]
        return sorted(found, key=lambda request: request.requested_at)

    async def answer(self, run_id: str, approval_id: str, decision: Decision) -> RunResult:
        reason = None if decision.reason is None else str(decision.reason)
        decision = decision.replace(approver=as_principal(decision.approver), reason=reason)
        ctx = await self._with_storage(None, partial(self._reopen_answered, run_id, approval_id, decision))
        return await self.drive(ctx, lifecycle.carry_on(ctx))

    def _reopen_answered(self, run_id: str, approval_id: str, decision: Decision) -> RunContext:
        closed = NotFound(f"{run_id} is not waiting for the approval {approval_id}; it may have been answered already")
        with self._locked(run_id) as saved:
            request, progress = (saved.result.approval, saved.progress) if saved else (None, None)
            if not (saved and request and progress and progress.grant and request.approval_id == approval_id):
                raise closed
            decision = approvals.checked(request, decision, progress)
            grant, late = approvals.granted(progress.grant, decision), self.clock.now() > request.expires_at
            return self._reopen(saved, msgspec.structs.replace(progress, grant=grant, answered=request, late=late))

    async def result(self, run_id: str, *, resume: bool = False, cancel: bool = False) -> RunResult:
        """A run as it stands. One whose process died is ended here, unless it has an answer to `resume` from."""
        while (live := self._live.get(run_id)) and live.worker and live is not ACTIVE.get():
            if cancel:
                GATE.stop(live.budget, lifecycle.ENDED)
                live.worker.get_loop().call_soon_threadsafe(live.worker.cancel)
            await asyncio.sleep(POLL_S)
        ctx = await self._with_storage(None, partial(self._result_or_reopened, run_id, resume, cancel))
        if isinstance(ctx, RunResult):
            return ctx
        if cancel:
            return await self.conclude(ctx, lifecycle.CANCELLED)
        if ctx.progress.answered:
            return await self.drive(ctx, lifecycle.carry_on(ctx))
        died = InternalError("the run's process died; calls that were in flight are charged in full")
        return await self.conclude(ctx, RunEnding(RunStatus.FAILED, error=died))

    def _result_or_reopened(self, run_id: str, resume: bool, cancel: bool) -> RunResult | RunContext:
        """Reopens a run that is to be cancelled, or whose process died."""
        seen = self._load(run_id)
        if seen.result.status.final or not (seen.running or cancel):
            return seen.result
        with self._locked(run_id) as saved:
            if saved and (progress := saved.progress):
                resumable = bool(progress.answered)
                if cancel or (saved.running and (resume or not resumable)):
                    return self._reopen(saved, progress, spends=resumable and not cancel)
            return (saved or seen).result

    @contextmanager
    def _locked(self, run_id: str) -> Iterator[Saved | None]:
        """The saved run, or None if somebody else has its lock. A run that is reopened inside keeps the lock."""
        if not self._runs.try_lock(run_id):
            yield None
            return
        try:
            yield self._load(run_id)
        finally:
            if run_id not in self._live:
                self._runs.unlock(run_id)

    async def settled(self, run_id: str) -> RunResult:
        """The run once it has ended or paused, wherever it is running."""
        while (result := await self.result(run_id, resume=True)).status is RunStatus.RUNNING:
            await asyncio.sleep(POLL_S)
        return result

    def _load(self, run_id: str) -> Saved:
        if saved := self._runs.load(run_id):
            return saved
        hint = f"in {self._runs.path}" if isinstance(self._runs, SqliteRuns) else "here; see `state.use: sqlite`"
        raise NotFound(f"there is no run {run_id} {hint}")

    def _parents_after_pause(self, progress: Progress) -> list[Budget]:
        """The budgets that it paused in. If they have ended, also the one that the answer comes from inside."""
        outer = self._paused_in.get(progress.run_id, [])
        going_on = [sharing.continuation(each) for each in outer]
        here = CURRENT.get()
        if here is None or any(each is rest or here in each.chain for each, rest in zip(outer, going_on, strict=True)):
            return going_on
        return [*going_on, here]

    def _reopen(self, saved: Saved, progress: Progress, *, spends: bool = True) -> RunContext:
        """Reopen a locked run. After a crash, the journal knows of calls that the saved state does not."""
        with suppress(NotFound):  # The spec may have been tightened while the run waited.
            progress.limits = progress.limits.tightest(self.app.effective.run_budget(progress.task))
        ctx = self.context(progress, self._parents_after_pause(progress))
        ctx.trace, ctx.keep = list(saved.result.trace), True
        if saved.running:
            lost = ctx.budget.spent.minus(progress.spent)
            accounts.add_spend(progress, Usage(lost.tokens), lost.nano_usd)
        progress.spent = ctx.budget.spent
        try:
            if spends:
                accounts.remember_blocks(progress, ctx.budget, sharing.blocks_of(ctx.budget))
                if progress.blocks:
                    sharing.join(ctx.budget, progress.blocks, progress.block_store)
            self._runs.save(lifecycle.snapshot(ctx, RunStatus.RUNNING))
        except SpendgateError:
            ctx.run.close(keep=True)
            raise
        self._paused_in.pop(progress.run_id, None)
        self._live[progress.run_id] = ctx
        return ctx
