"""The worker of a store: calls share its commits, and no event loop waits for it."""

import asyncio
import multiprocessing
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from spendgate.budgets.amounts import Limits
from spendgate.budgets.store.sqlite import Sqlite
from spendgate.budgets.store.store import Store
from spendgate.runs.run import open_run
from tests.gate.test_gate import CENT, Flat, admit, budget, cost, elsewhere


class SlowDisk(Sqlite):
    def __init__(self, path):
        super().__init__(str(path))
        self.syncing, self.synced = threading.Event(), threading.Event()
        self.synced.set()

    def commit(self):
        self.syncing.set()
        assert self.synced.wait(30)
        super().commit()

    def stall(self):
        self.syncing.clear()
        self.synced.clear()


@pytest.fixture
def disk(tmp_path):
    return SlowDisk(tmp_path / "store.db")


def journalled(store, key="key"):
    return budget(Limits.parse(max_usd=1), key=key, store=store)


async def test_the_loop_goes_on_during_a_commit_but_its_calls_do_not(disk):
    run = journalled(Store(disk))
    await admit(run, Flat(1))
    disk.stall()
    calls = [await elsewhere(run, 1) for _ in range(3)]
    assert disk.syncing.is_set()
    assert not any(call.done() for call in calls)
    disk.synced.set()
    await asyncio.gather(*calls)
    assert len(run.store.read("SELECT * FROM journal")[1]) == 4


def test_a_loop_that_ends_during_a_commit_leaves_no_hold_and_no_lock(disk, caplog):
    opened = open_run(Limits.parse(max_usd=1), key="key", store=Store(disk))
    run = opened.budget

    async def main():
        first = await admit(run, Flat(1))
        disk.stall()
        await elsewhere(run, 50)
        return first

    asyncio.run(main()).settle(cost(1))
    disk.synced.set()
    opened.close(keep=True)
    assert (run.held.nano_usd, journalled(run.store).spent.nano_usd, caplog.text) == (0, CENT, "")


async def test_many_runs_on_one_store_do_not_starve_each_others_commits(disk):
    store = Store(disk)
    runs = [journalled(store, f"key {number}") for number in range(50)]
    for _ in range(3):
        await asyncio.wait_for(asyncio.gather(*(admit(run, Flat(1)) for run in runs)), 30)
    assert len(disk.execute("SELECT * FROM journal")) == 150


def hold_two(path):
    async def main():
        run = journalled(path)
        await admit(run, Flat(1))
        await asyncio.wait_for(admit(run, Flat(1)), 10)

    asyncio.run(main())


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_forked_child_commits_with_threads_of_its_own(tmp_path):
    hold_two(tmp_path / "parent.db")
    child = multiprocessing.get_context("fork").Process(target=hold_two, args=[tmp_path / "child.db"])
    child.start()
    child.join(30)
    assert child.exitcode == 0


OUTLIVES_MAIN = """
import asyncio, threading
from tests.gate.test_worker import Flat, admit, journalled

async def main():
    run = journalled(None)
    for _ in range(3):
        await admit(run, Flat(1))
    print(run.held.model_calls)

threading.Thread(target=lambda: threading.main_thread().join() or asyncio.run(main())).start()
"""


def test_a_loop_that_outlives_the_main_thread_still_gets_its_holds():
    command = [sys.executable, "-c", OUTLIVES_MAIN]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("3\n", "")
