"""Runs that pause inside a `spendgate.budget` block keep to its cap together, wherever they are answered."""

import asyncio
import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import openai
import pytest

from spendgate import FakeClock, budget, load
from spendgate.errors import BudgetExceeded, StoreError
from spendgate.testing import Reply, ToolCall

CAP = Decimal("0.02")
ASKS = Reply(tokens=10, tool_calls=[ToolCall("pay", {})])
LONG = Reply(tokens=1500)  # $0.015, so the cap has room for one.
CHAT = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1500}
OUTER = "outer: { tools: [start, pay], approvals: { tools: [pay] }, budget: { max_usd: 0.02 } }, "
ANSWER = "import spendgate, sys; print(spendgate.load().approve_sync(*sys.argv[1:], approver='mara').status.value)"


@pytest.fixture
def app(project, upstream):
    def app(state="sqlite", **options):
        project.write("actions.py", "def pay(): return 'paid'")
        project.tool("pay")
        return project.load(
            "models:\n  provider: openai.chat\n  default: gpt-4o\n"
            "  prices: { gpt-4o: { input_per_mtok: 2.5, output_per_mtok: 10 } }",
            "tools: { manifests: tools/*.yaml }",
            "tasks: { t: { tools: [pay], approvals: { tools: [pay] } } }",
            f"state: {{ use: {state} }}",
            **options,
        )

    upstream.reply = LONG
    return app


@pytest.fixture
def pause(upstream):
    def pause(harness, **options):
        upstream.queue(ASKS)
        waiting = harness.run_sync("t", "pay them", **options)
        return waiting.run_id, waiting.approval.approval_id

    return pause


def elsewhere(*waiting, **env):
    """Answers each run from a process of its own, all at once."""
    command, env = [sys.executable, "-c", ANSWER], os.environ | env
    processes = [subprocess.Popen([*command, *ids], env=env, stdout=subprocess.PIPE, text=True) for ids in waiting]
    return sorted(process.communicate(timeout=60)[0].strip() for process in processes)


def here(harness, ids):
    return harness.approve_sync(*ids, approver="mara")


def listed(spendgate):
    return [each["budget"] for each in json.loads(spendgate("budget", "list", "--json").stdout)]


@pytest.mark.parametrize("ledger", [None, "run.md"])
def test_runs_answered_by_other_processes_share_what_the_block_had_left(app, pause, upstream, spendgate, ledger):
    harness = app()
    with budget(max_usd=CAP, ledger=ledger), budget(max_usd=1):
        waiting = [pause(harness) for _ in range(3)]
    statuses = elsewhere(*waiting)
    assert upstream.bill <= CAP
    assert statuses == ["blocked", "blocked", "completed"]
    assert listed(spendgate) == []


def test_what_the_block_spends_after_a_pause_is_not_spent_again_elsewhere(app, pause, upstream):
    with budget(max_usd=CAP) as block, budget(max_usd=1) as inner:
        client = inner.instrument(openai.OpenAI())
        waiting = pause(app())
        client.chat.completions.create(**CHAT)
    assert block.remaining == CAP - upstream.bill
    assert elsewhere(waiting) == ["blocked"]
    assert upstream.bill <= CAP


def test_an_open_block_has_only_what_a_run_answered_elsewhere_left_it(app, pause, upstream, tmp_path):
    with budget(max_usd=CAP) as block:
        assert elsewhere(pause(app()), HOME=str(tmp_path / "other")) == ["completed"]
        assert block.remaining == CAP - upstream.bill
        with pytest.raises(BudgetExceeded):
            block.instrument(openai.OpenAI()).chat.completions.create(**CHAT)
    assert upstream.bill <= CAP


async def test_a_call_in_flight_at_the_pause_counts_as_held_and_then_at_its_cost(app, pause, upstream):
    harness = app()
    upstream.queue(Reply(tokens=10, delay_s=0.5))
    async with budget(max_usd=1) as block:
        call = asyncio.create_task(block.instrument(openai.AsyncOpenAI()).chat.completions.create(**CHAT))
        while not upstream.calls:
            await asyncio.sleep(0.01)
        waiting = pause(harness)  # It blocks this loop, so the call cannot settle meanwhile.
        assert block.remaining < Decimal("0.985")
        await call
        assert block.remaining == 1 - upstream.bill
        assert (await asyncio.to_thread(elsewhere, waiting)) == ["completed"]
        assert block.remaining == 1 - upstream.bill


def test_counts_are_shared_like_dollars(app, pause, upstream):
    harness = app()
    with budget(max_model_calls=3):
        waiting = [pause(harness) for _ in range(2)]
    assert [here(load(), ids).status for ids in reversed(waiting)] == ["completed", "blocked"]
    assert len(upstream.calls) == 3


def test_a_run_that_pauses_again_stays_under_its_block(app, pause, upstream):
    harness = app()
    with budget(max_usd=CAP):
        first, second = pause(harness), pause(harness)
    upstream.queue(ASKS)
    again = here(load(), first)
    assert here(harness, second).ok
    assert here(load(), (again.run_id, again.approval.approval_id)).status == "blocked"
    assert upstream.bill <= CAP


@pytest.mark.parametrize("state", ["memory", "sqlite"])
def test_the_block_that_answers_does_not_replace_the_one_that_ended(app, pause, upstream, spendgate, state):
    harness = app(state)
    with budget(max_usd=CAP):
        first, second, third = (pause(harness) for _ in range(3))
    with budget(max_usd=1) as answering:
        assert here(harness, first).ok
    with budget(max_usd=1):
        assert here(harness, second).status == "blocked"
    assert here(harness, third).status == "blocked"
    assert answering.spent < upstream.bill <= CAP
    assert listed(spendgate) == []


@pytest.mark.parametrize("state", ["memory", "sqlite"])
def test_runs_can_be_answered_as_one_enclosing_block_ends_after_another(app, pause, upstream, state):
    harness, upstream.reply = app(state), Reply(tokens=10)
    with budget(max_usd=1):
        with budget(max_usd=CAP):
            first, second = pause(harness), pause(harness)
        assert here(harness, first).ok
    assert here(harness, second).ok


@pytest.mark.parametrize("state", ["memory", "sqlite"])
def test_a_run_and_one_that_its_tool_started_share_its_limit_when_both_pause(project, app, pause, upstream, state):
    app(state)
    project.tool("start")
    project.write("harness.yaml", Path("harness.yaml").read_text().replace("tasks: {", "tasks: { " + OUTER))
    inner = []
    harness = load(tools={"start": lambda: inner.append(pause(harness))})
    upstream.queue(Reply(tokens=10, tool_calls=[ToolCall("start", {}), ToolCall("pay", {})]))
    outer = harness.run_sync("outer", "go")
    assert here(harness, (outer.run_id, outer.approval.approval_id)).ok
    assert here(harness, inner[0]).status == "blocked"
    assert upstream.bill <= CAP


def test_a_named_parent_is_charged_once_beside_the_block(app, pause, upstream, spendgate):
    spendgate("budget", "set", "team", "--max-usd", "1")
    with budget(max_usd=CAP, parent="team"):
        waiting = pause(app())
    assert elsewhere(waiting) == ["completed"]
    assert listed(spendgate) == ["team"]
    with budget(parent="team") as team:
        assert team.remaining == 1 - upstream.bill


async def test_without_the_blocks_store_a_run_stays_waiting_and_can_be_cancelled(app, pause, upstream):
    with budget(max_usd=CAP):
        waiting = pause(app())
    stranger = load(store="another.db")
    with pytest.raises(StoreError, match=r"store\.db.*not in .*another\.db.*SPENDGATE_STORE"):
        await stranger.approve(*waiting, approver="mara")
    assert (await stranger.result(waiting[0])).status == "awaiting_approval"
    assert (await stranger.cancel(waiting[0])).status == "cancelled"
    assert len(upstream.calls) == 1


def test_a_run_saved_without_its_blocks_resumes_with_what_it_kept(app, upstream):
    harness, saved = app(), Path(__file__).with_name("waiting_v1.json").read_text()
    result = json.loads(saved)["result"]
    assert harness.run_sync("t", "make the state file").ok
    with closing(sqlite3.connect(".harness/state.db")) as database, database:
        database.execute("INSERT INTO runs VALUES ('app', ?, NULL, ?)", (result["run_id"], saved))
    upstream.reply, before = Reply(tokens=100_000), upstream.bill
    clock = FakeClock(datetime.fromisoformat(result["started_at"]))
    done = here(load(clock=clock), (result["run_id"], result["approval"]["approval_id"]))
    assert done.error.message == "budget max_usd (0.02) reached"
    assert Decimal("0.015") < upstream.bill - before <= done.cost_usd <= CAP


@pytest.mark.parametrize("state", ["memory", "sqlite"])
def test_a_block_that_names_a_store_is_kept_there(app, pause, upstream, home, state):
    harness = app(state)
    with budget(max_usd=CAP, store="named.db"):
        first, second = pause(harness), pause(harness)
    answering = load(store="named.db") if state == "sqlite" else harness
    with budget(max_usd=1):
        assert [here(answering, ids).status for ids in (first, second)] == ["completed", "blocked"]
    assert upstream.bill <= CAP
    assert not list(home.rglob("store.db"))


def test_a_block_kept_in_the_memory_of_another_process_is_named_as_the_cause(app, pause, upstream, capfd):
    with budget(max_usd=CAP, store="memory://"):
        waiting = pause(app())
    assert elsewhere(waiting) == [""]
    assert "kept in a memory:// store, which cannot be reached from here" in capfd.readouterr().err
    assert len(upstream.calls) == 1
