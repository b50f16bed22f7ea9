import asyncio
import contextvars
import multiprocessing
from typing import NamedTuple

import pytest

from spendgate.budgets.admission import Demand
from spendgate.budgets.amounts import Limits
from spendgate.budgets.records import ASSUMED, UNSENT, Line, Outcome
from spendgate.budgets.store.sqlite import Sqlite
from spendgate.budgets.store.store import Store
from spendgate.errors import BudgetExceeded, DeadlineExceeded, StoreError, UsageError
from spendgate.gate import gate
from spendgate.gate.gate import GATE
from spendgate.gate.tools import ToolQuote, charge
from spendgate.gate.waiting import MAX_PASSES
from spendgate.runs.run import open_run

CENT = 10**7


class Flat(NamedTuple):
    """A call whose worst case is so many cents."""

    cents: int
    model: str = "m"
    label: str = ""

    @property
    def demand(self):
        return Demand(self.cents * CENT, 0, 0, 0)

    def worst_case(self, limit):
        return (Line("m", fee_nano=self.cents * CENT),)


def cost(cents):
    return Outcome("settled", (Line("m", fee_nano=cents * CENT),))


def budget(*limits, **options):
    return open_run(*limits, **options).budget


async def admit(run, quote):
    return await GATE.reserve(run, quote)


async def elsewhere(run, cents):
    """A call from an unrelated task, which has had time to queue."""
    task = asyncio.create_task(admit(run, Flat(cents)), context=contextvars.Context())
    await asyncio.sleep(0.01)
    return task


@pytest.fixture(params=["memory", "journalled"])
def run(request):
    run = open_run(Limits.parse(max_usd=1), key="k" if request.param == "journalled" else None)
    yield run.budget
    run.close()


async def test_a_hold_keeps_others_waiting_until_it_settles_for_less(run):
    hold = await GATE.reserve(run, Flat(80))
    waiter = await elsewhere(run, 30)
    assert not waiter.done()

    hold.settle(cost(25))
    (await waiter).settle(cost(30))
    assert (run.spent.nano_usd, run.held.nano_usd) == (55 * CENT, 0)


async def test_a_small_call_does_not_overtake_one_that_waits(run):
    hold = await GATE.reserve(run, Flat(80))
    large, small = await elsewhere(run, 90), await elsewhere(run, 5)
    assert not small.done()

    hold.settle(cost(10))
    (await large).settle(ASSUMED)
    with pytest.raises(BudgetExceeded, match=r"step 3: 'run' has \$0.00 left of max_usd \$1.00"):
        await small


async def test_a_waiter_that_leaves_frees_those_behind_it(run):
    await GATE.reserve(run, Flat(80))
    large, small = await elsewhere(run, 90), await elsewhere(run, 5)
    large.cancel()
    await small
    assert run.held.nano_usd == 85 * CENT


async def test_a_task_does_not_wait_on_its_own_hold_nor_do_its_children(run):
    await GATE.reserve(run, Flat(80))
    with pytest.raises(BudgetExceeded, match="held by calls in flight"):
        await asyncio.create_task(admit(run, Flat(30)))


async def test_a_hold_on_an_unrelated_budget_does_not_keep_a_task_from_waiting(run):
    blocker = await (await elsewhere(run, 80))
    await GATE.reserve(budget(Limits.parse(max_usd=1)), Flat(10))
    asyncio.get_running_loop().call_later(0.01, blocker.settle, cost(10))
    assert await GATE.reserve(run, Flat(30))


async def test_only_the_first_settlement_counts(run):
    hold = await GATE.reserve(run, Flat(80))
    hold.settle(UNSENT)
    hold.settle(ASSUMED)
    assert run.spent == run.held == (0, 0, 0, 0)


async def test_a_cost_above_its_hold_is_booked_in_full_and_stops_the_run(run):
    assert (await GATE.reserve(run, Flat(10))).settle(cost(11)).breach
    assert run.spent.nano_usd == 11 * CENT
    with pytest.raises(BudgetExceeded, match="makes no more calls"):
        await GATE.reserve(run, Flat(1))


async def test_a_wait_ends_at_the_deadline():
    run = budget(Limits.parse(max_usd=1, deadline="200ms"))
    await GATE.reserve(run, Flat(80))
    with pytest.raises(DeadlineExceeded, match="200ms"):
        await (await elsewhere(run, 30))


async def test_a_call_is_held_against_every_ancestor_or_none(run):
    child = budget(Limits.parse(max_usd=5), name="child", parents=[run])
    (await GATE.reserve(child, Flat(60))).settle(ASSUMED)
    with pytest.raises(BudgetExceeded) as refusal:
        await GATE.reserve(child, Flat(60))
    assert refusal.value.details["budget"] == "run"
    assert child.spent == run.spent
    assert child.held == run.held == (0, 0, 0, 0)


async def test_a_run_under_the_same_key_goes_on_from_its_journal_with_open_holds_charged():
    first = budget(Limits.parse(max_usd=1), key="job")
    (await GATE.reserve(first, Flat(50))).settle(cost(20))
    await GATE.reserve(first, Flat(30))
    assert budget(Limits.parse(max_usd=1), key="job").spent.nano_usd == 50 * CENT


async def test_nothing_is_admitted_when_the_hold_cannot_be_written():
    run = budget(Limits.parse(max_usd=1), key="job")
    run.store.database.execute("PRAGMA query_only = ON")
    with pytest.raises(StoreError, match="cannot use the store"):
        await GATE.reserve(run, Flat(10))
    assert run.spent == run.held == (0, 0, 0, 0)
    run.store.database.execute("PRAGMA query_only = OFF")


def test_a_forked_copy_of_a_budget_cannot_spend_it_again():
    run = budget(Limits.parse(max_usd=1))

    def spend():
        with pytest.raises(UsageError, match="another process"):
            charge(run, ToolQuote.of(1))

    process = multiprocessing.get_context("fork").Process(target=spend)
    process.start()
    process.join()
    assert process.exitcode == 0


async def test_a_waiter_hears_of_another_process_though_the_first_in_line_has_no_shared_budget(tmp_path, spendgate):
    path = str(tmp_path / "store.db")
    spendgate("budget", "set", "team", "--max-usd", "1", "--store", path)
    other_process = await (await elsewhere(budget(store=Store(Sqlite(path)), shared=["team"]), 80))
    root = budget(store=path, key="root")
    local, team = budget(Limits.parse(max_usd=1), parents=[root]), budget(parents=[root], shared=["team"])
    blocker = await (await elsewhere(local, 80))
    first, second = await elsewhere(local, 30), await elsewhere(team, 30)

    other_process.settle(cost(1))
    (await second).settle(UNSENT)
    assert not first.done()
    blocker.settle(UNSENT)
    await first


async def test_a_call_that_fits_passes_one_that_has_waited_a_second_but_only_so_often(run):
    silent = await (await elsewhere(run, 80))
    large = await elsewhere(run, 90)
    for _ in range(MAX_PASSES):
        (await (await elsewhere(run, 1))).settle(cost(0))
    small = await elsewhere(run, 1)
    await asyncio.sleep(0.1)
    assert not small.done()
    silent.settle(cost(1))
    assert await large and await small


async def test_the_work_of_a_long_line_grows_only_with_its_length(monkeypatch):
    monkeypatch.setattr("spendgate.gate.waiting.REVIEW_S", 600)
    decisions, decide = [], gate.decide
    monkeypatch.setattr(gate, "decide", lambda *args, **options: decisions.append(1) or decide(*args, **options))
    run = budget(Limits.parse(max_usd=1))

    async def call():
        hold = await GATE.reserve(run, Flat(60))
        await asyncio.sleep(0)
        hold.settle(cost(0))

    await asyncio.gather(*(call() for _ in range(1000)))
    assert len(decisions) < 40 * 1000
