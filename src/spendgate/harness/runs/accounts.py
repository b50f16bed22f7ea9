"""Opens a run's budget, adds up its spend, and words the refusals that stop it."""

import os
from collections.abc import Sequence
from decimal import Decimal
from weakref import WeakSet

from spendgate.budgets.admission import Demand, NoRoom, decide
from spendgate.budgets.amounts import Limit, Limits
from spendgate.budgets.durations import seconds_since_boot
from spendgate.budgets.records import Entry
from spendgate.budgets.store.url import Location
from spendgate.errors import BudgetExceeded, RunBlocked
from spendgate.gate import refusals
from spendgate.gate.budget import Budget, Hold
from spendgate.gate.gate import GATE
from spendgate.harness.clock import Clock, SystemClock
from spendgate.harness.runs.state import Progress, Runs, SqliteRuns
from spendgate.harness.values import Usage
from spendgate.runs import sharing
from spendgate.runs.run import Run, open_run, store_for

ONE_MODEL_CALL = Demand(0, 1, 0, 0)
ONE_TOOL_CALL = Demand(0, 0, 0, 0, model_calls=0, tool_calls=1)

HAVE_PAUSED_RUNS: WeakSet[Budget] = WeakSet()


def open_budget(
    progress: Progress, parents: Sequence[Budget], store: Location | None, runs: Runs | None, clock: Clock
) -> Run:
    """The gate's side of a run, going on from whatever it has spent. With durable state, every hold is journalled."""
    above = [each for parent in parents for each in parent.chain]
    inherited = {each.name for each in above if each.is_named}
    shared = [name for name in progress.shared if name not in inherited]
    if progress.block_store and os.path.isfile(progress.block_store) and not any(each.store for each in above):
        store = store or progress.block_store
    if isinstance(runs, SqliteRuns) and not (store or parents or shared or progress.ledger or progress.blocks):
        store = f"{runs.path}-spend"  # Beside the state, so that whoever can read the one finds the other.
    run = open_run(
        progress.limits,
        name=f"{progress.task or 'session'} ({progress.run_id})",
        parents=parents,
        shared=shared,
        store=store,
        ledger=progress.ledger,
        key=progress.run_id if isinstance(runs, SqliteRuns) else None,
        spent=progress.spent,
        tags=progress.tags,
        clock=seconds_since_boot if isinstance(clock, SystemClock) else lambda: clock.now().timestamp(),
    )
    budget, blocks = run.budget, sharing.blocks_of(run.budget)
    named = (parent.name for each in budget.chain if not each.is_named for parent in each.parents if parent.is_named)
    progress.shared = tuple(dict.fromkeys(name for name in named if name not in blocks))
    budget.run_id = progress.run_id
    if progress.seconds_left is not None:
        budget.expires = budget.clock() + progress.seconds_left
    return run


def usage_of(entry: Entry) -> tuple[Usage, int]:
    """An entry's tokens, and its cost in nano-dollars."""
    tokens = output_tokens = nano_usd = 0
    for line in entry.lines:
        tokens += line.tokens
        output_tokens += line.output_tokens
        nano_usd += line.nano_usd
    return Usage(tokens - output_tokens, output_tokens), nano_usd


def add_spend(progress: Progress, usage: Usage, nano_usd: int) -> None:
    before = progress.usage
    progress.usage = Usage(before.input_tokens + usage.input_tokens, before.output_tokens + usage.output_tokens)
    progress.nano_usd += nano_usd


def enclosing(budget: Budget) -> list[Budget]:
    """The blocks and runs that it is directly inside."""
    return [parent for parent in budget.parents if not parent.is_named]


def suspend_budget(progress: Progress, budget: Budget, runs: Runs) -> None:
    """Stop the clock. An enclosing budget may be gone by the answer, so the run keeps no more than it had left.

    Where another process can answer, what that budget has left is shared through the store from now on.
    """
    progress.seconds_left = budget.time_left()
    # A run that others paused inside will go on as a new budget, and they under what is left of the old one.
    outermost = [budget] if budget in HAVE_PAUSED_RUNS else enclosing(budget) if isinstance(runs, SqliteRuns) else []
    remember_blocks(progress, budget, sharing.share(budget, outermost))
    for outer in budget.chain[1:]:
        if not outer.is_named:
            kept = outer.caps.less(outer.spent.plus(outer.held).minus(budget.spent))
            progress.limits = progress.limits.tightest(Limits.of(kept, outer.deadline))


def remember_blocks(progress: Progress, budget: Budget, names: tuple[str, ...]) -> None:
    if names:
        progress.blocks = tuple(dict.fromkeys((*progress.blocks, *names)))
        progress.block_store = progress.block_store or store_for([budget]).database.name


def shortfall(budget: Budget, demand: Demand, of: Hold | None = None) -> BudgetExceeded | None:
    """Ask the admission rule, holding nothing, whether the budgets in this process have room for `demand`.

    With `of`, the demand is an addition to that hold, so it cannot wait for the hold to settle.
    """
    with GATE.lock:
        verdict = decide([each for each in budget.chain if not each.is_named], demand, may_wait=not of, alone=True)
        return (
            refusals.exhausted(verdict, of.worst.step if of else budget.step) if isinstance(verdict, NoRoom) else None
        )


def lowering_cause(budget: Budget, hold: Hold, demand: Demand) -> BudgetExceeded:
    """The limit that left no room for one more token of this hold's reply."""
    one_more = Demand(0, 0, demand.output_rate, 1, demand.outputs, model_calls=0)
    return shortfall(budget, one_more, hold) or cut_short(Limit.USD in hold.capped, hold.worst.step, hold.limit)


def cut_short(caps_dollars: bool, step: int, tokens: int | None) -> BudgetExceeded:
    limit = "max_usd" if caps_dollars else "max_tokens"
    message = f"budget exhausted at step {step}: the reply was cut at {tokens} tokens to keep within {limit}"
    return BudgetExceeded(message, {"limit": limit})


def overrun(run: Run) -> BudgetExceeded | None:
    """After a provider billed past its hold: the limit that this broke, or else the breach itself."""
    if run.breach is None:
        return None
    budget = run.budget
    for limit in (Limit.TOKENS, Limit.USD):
        if (cap := budget.caps[limit]) is not None and budget.spent[limit] > cap:
            return BudgetExceeded(run.breach.message, {"budget": budget.name, "limit": limit.setting})
    return run.breach


def as_block(refusal: BudgetExceeded, budget: Budget, hook: str) -> RunBlocked:
    """A run's own limit is named in the format's words. Another budget's keeps the gate's, which say whose it is."""
    limit = str(refusal.details.get("limit"))
    code = "model_not_allowed" if limit == "models" else "budget_exceeded"
    details: dict[str, object] = {"hook": hook, "code": code, "limit": limit}
    if refusal.details.get("budget") == budget.name and limit in [each.setting for each in Limit]:
        value = getattr(budget.limits, limit)
        return RunBlocked(f"budget {limit} ({float(value) if isinstance(value, Decimal) else value}) reached", details)
    return RunBlocked(
        refusal.message, details | {k: v for k, v in refusal.details.items() if k in ("budget", "resets")}
    )
