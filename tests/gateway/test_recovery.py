"""What a ledger holds after its run has died, with and without the journal and the watchdog."""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from spendgate import budget
from spendgate.budgets.amounts import UNLIMITED
from spendgate.ledger import files
from spendgate.ledger.run import RunLedger
from spendgate.runs.run import open_run
from spendgate.testing import Reply
from tests.gateway.live_run import CHAT, eventually, value

CENT_CALL = {**CHAT, "max_tokens": 1000}
ROW = "Step=x Model=gpt-4o InputTok=0 OutputTok=40000 InCostPerM=0 OutCostPerM=10"


@pytest.fixture(autouse=True)
def _full_replies(provider):
    provider.reply = Reply(tokens=1000)


def spend_all(run):
    while run.post(json=CENT_CALL).is_success:
        pass


def die_with_calls_in_flight(run, provider, calls):
    release, before = threading.Event(), len(provider.calls)
    provider.reply = Reply(tokens=1000, wait_for=release)
    with ThreadPoolExecutor(calls) as pool:
        posts = [pool.submit(run.post, json=CENT_CALL) for _ in range(calls)]
        eventually(lambda: len(provider.calls) - before + sum(post.done() for post in posts) >= calls)
        run.kill_with_its_watchdog()
        release.set()
    provider.reply = Reply(tokens=1000)


def test_the_ledger_alone_bounds_the_bill_when_its_container_keeps_dying(start, provider, spendgate, home):
    for _ in range(3):
        run = start("--max-usd", "0.10")
        die_with_calls_in_flight(run, provider, 3)
        shutil.rmtree(home / ".local/state")
    last = start()
    spend_all(last)
    assert last.finish() == 3
    assert "it is charged the most that it can be" in last.stderr
    assert Decimal("0.09") <= provider.bill <= last.spent <= Decimal("0.10")
    assert spendgate("check", "run.md").returncode == 0


def test_the_journal_gives_the_exact_spend_and_rows_added_since_are_kept(start, provider, spendgate):
    run = start("--max-usd", "1")
    for _ in range(3):
        run.post(json=CENT_CALL)
    run.kill_with_its_watchdog()
    assert spendgate("record", "run.md", *ROW.split()).returncode == 0
    second = start()
    assert second.finish() == 0
    assert "its record is restored" in second.stderr
    assert second.spent == provider.bill + Decimal("0.40")


def test_a_run_from_another_home_is_kept_when_the_first_home_comes_back(start, provider, tmp_path):
    run = start("--max-usd", "1")
    run.post(json=CENT_CALL)
    run.kill_with_its_watchdog()
    elsewhere = start(env={"HOME": str(tmp_path / "other")})
    elsewhere.post(json=CENT_CALL)
    elsewhere.finish()
    spent = elsewhere.spent
    assert (start().finish(), value(run.ledger)) == (0, spent)
    assert provider.bill <= spent <= provider.bill + Decimal("0.04")


@pytest.mark.parametrize("watchdog", ["lives", "dies"])
def test_a_new_ledger_in_a_killed_runs_place_keeps_its_own_cap(start, provider, spendgate, watchdog):
    run = start("--max-usd", "1")
    run.post(json=CENT_CALL)
    if watchdog == "dies":
        run.kill_with_its_watchdog()
    else:
        run.process.kill()
        eventually(lambda: not (lock := run.ledger.with_name(".run.md.run")).exists() or lock.stat().st_size)
        time.sleep(0.02)  # It has ended the program, and has yet to load the code that restores a ledger.
    run.ledger.unlink()
    before = provider.bill
    assert spendgate("init", "run.md", "--max-usd", "0.03").returncode == 0
    second = start()
    spend_all(second)
    assert second.finish() == 3
    assert 0 < provider.bill - before == second.spent <= value(run.ledger, "rates.budget") == Decimal("0.03")


def test_a_run_started_at_once_after_a_kill_waits_for_the_watchdog(start, provider):
    run = start("--max-usd", "1")
    run.post(json=CENT_CALL)
    run.ledger.unlink()
    run.process.kill()
    second = open_run(ledger=run.ledger)
    second.close()
    assert Decimal(second.budget.spent.nano_usd).scaleb(-9) == provider.bill


def test_hard_links_are_one_ledger(start, provider, spendgate, tmp_path):
    spendgate("init", "run.md", "--max-usd", "0.03")
    os.link(tmp_path / "run.md", tmp_path / "other.md")
    run = start()
    second = spendgate("run", "--ledger", "other.md", "--", "true")
    assert (second.returncode, "belongs to a live run" in second.stderr) == (2, True)
    spend_all(run)
    run.finish()
    assert run.ledger.samefile(tmp_path / "other.md")
    assert value(tmp_path / "other.md") == provider.bill
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other.md", "run.md"]


def test_most_calls_wait_for_no_rewrite_and_each_is_within_the_allowance_on_disk(tmp_path, monkeypatch):
    path, writes, replace = tmp_path / "run.md", [], files.replace
    monkeypatch.setattr(files, "replace", lambda *args: (replace(*args), writes.append(1)))
    monkeypatch.setattr("spendgate.runs.ledger_writer.INTERVAL_S", 60)
    with budget(max_usd=1, ledger=path) as run:
        for number in range(1, 1001):
            run.spend("0.0005")
            if number % 97 == 0:
                on_disk = RunLedger(path.read_bytes(), UNLIMITED, run_id="", started=0, name="").unclosed.allowance
                assert number * 500_000 <= on_disk.nano_usd <= number * 500_000 + 21_000_000
    assert len(writes) < 60
