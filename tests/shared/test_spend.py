"""`spendgate spend`, credits and archives, on calls that are written straight into the store."""

import csv
import io
import json
import random
import shutil
import socket
import sys
from collections import Counter
from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from spendgate.bookkeeping import export
from spendgate.budgets.folders import state_folder
from spendgate.budgets.records import Line, Rates
from spendgate.budgets.store import schema, summary
from spendgate.budgets.store.credits import credit_budget
from tests.shared.helpers import (
    AGENT,
    SPENDGATE,
    Clock,
    book,
    connect,
    hold,
    nano,
    set_budget,
    settle,
    spend,
    spent_and_held,
    usd,
)

GPT = Rates(2_500_000_001, 0, 0, 10_000_000_000)


@pytest.fixture
def store(url, monkeypatch):
    monkeypatch.setenv("SPENDGATE_STORE", url)
    store = Clock("2026-03-01T00:00Z").store(connect(url).database)
    set_budget(store, "org", "1000", per="month", timezone="Asia/Kathmandu")
    for name in ("search", "ads"):
        set_budget(store, name, parent="org")
    set_budget(store, "carol", parent="search")
    set_budget(store, "Org", "5")
    return store


def rows(cli, *args):
    result = cli("spend", *args, "--format", "json")
    assert result.code == 0, result.err
    return json.loads(result.out)


def dollars_by(cli, key, *args):
    return {row[key]: row["usd"] for row in rows(cli, *args, "--by", key)}


def test_totals_by_any_keys_are_those_of_the_calls(cli, store, monkeypatch):
    monkeypatch.setattr(summary, "_ROWS_A_QUERY", 7)
    chance, zone, calls = random.Random(15), ZoneInfo("Asia/Kathmandu"), []
    for _ in range(120):
        at = datetime.fromisoformat("2026-03-30T00:00Z").timestamp() + chance.random() * 4 * 86400
        call = {key: chance.choice(["a", "b", ""]) for key in ("provider", "token", "run", "repo")}
        call |= {"model": chance.choice("mn"), "budget": chance.choice(["org", "ads", "search", "carol", "Org"])}
        line = Line(call["model"], GPT, chance.randrange(999), output_tokens=chance.randrange(999))
        fields = {key: call[key] for key in ("provider", "token", "run")}
        book(store, call["budget"], at, line, tags={"repo": call["repo"]} if call["repo"] else {}, **fields)
        calls.append((call | {"day": str(datetime.fromtimestamp(at, zone).date())}, line.nano_usd))
    for keys in (["budget", "repo"], ["day", "model", "run"], ["repo", "provider", "token"]):
        expected = Counter()
        for call, cost in calls:
            if call["budget"] != "Org" and call["day"] >= "2026-04-01":
                expected[tuple(call[key] or None for key in keys)] += cost
        # A moment between quarters of an hour is answered from the calls, not from their totals.
        for until in ("2026-04", "2026-04-30T10:01"):
            found = rows(cli, "org", "--by", ",".join(keys), "--since", "2026-04-01", "--until", until)
            assert {tuple(row[key] for key in keys): nano(row["usd"]) for row in found} == expected


def test_a_second_model_assumed_charges_and_dead_holds_stand_apart(cli, store):
    book(store, "ads", "2026-03-02", Line("big", fee_nano=nano("1")), Line("small", fee_nano=nano("0.25")))
    book(store, "ads", "2026-03-02", Line("big", fee_nano=nano("2")), state="assumed", request_id="req_7")
    hold(store, "carol", "4")
    found = [(row["model"], row["usd"], row["assumed_usd"], row["calls"]) for row in rows(cli, "org")]
    assert found == [("flat", "4.00", "4.00", 1), ("big", "3.00", "2.00", 2), ("small", "0.25", "0.00", 0)]
    assert dollars_by(cli, "budget", "org") == {"carol": "4.00", "ads": "3.25"}
    assert {row["call_request_id"]: row["usd"] for row in rows(cli, "ads", "--by", "call")} == {
        None: "1.25",
        "req_7": "2.00",
    }
    assert cli("spend", "org").out.splitlines()[-1].split() == ["total", "$7.2500", "$6.0000", "-", "3", "0"]


def test_a_call_stays_with_a_budget_that_has_moved_or_gone(cli, store):
    book(store, "carol", "2026-03-02", Line("m", fee_nano=nano("1")))
    set_budget(store, "carol", parent="org")
    book(store, "carol", "2026-03-03", Line("m", fee_nano=nano("2")))
    assert cli("budget", "remove", "carol").code == 0
    assert dollars_by(cli, "budget", "org") == {"carol": "3.00"}
    assert dollars_by(cli, "budget", "search") == {"carol": "1.00"}


def test_text_stays_text_in_a_spreadsheet_and_a_terminal(cli, store):
    for number, text in enumerate(("=1+1", " @x", "a;-2", 'say "hi", twice', "\x1b[2J\r=x\0")):
        book(store, "ads", "2026-03-02", Line(text, fee_nano=9 - number))
    _, *found = csv.reader(io.StringIO(cli("spend", "org", "--format", "csv").out))
    assert [row[0] for row in found] == ["'=1+1", "' @x", "a;'-2", 'say "hi", twice', "\ufffd[2J\ufffd=x\ufffd"]
    assert "\x1b" not in cli("spend", "org").out


def test_a_credit_is_a_new_entry_that_gives_room_back_to_the_whole_line(cli, url, monkeypatch, tmp_path):
    monkeypatch.setenv("SPENDGATE_STORE", url)
    store = connect(url)
    cli("budget", "set", "org", "--max-usd", "1")
    cli("budget", "set", "org/carol", "--max-usd", "1")
    spend(store, "org/carol", "1")
    assert "at most the $1.00" in cli("budget", "credit", "org/carol", "1.01", "--why", "outage").err
    assert cli("budget", "credit", "org/carol", "0.40", "--why", "outage").code == 0
    spend(store, "org/carol", "0.40")
    assert spent_and_held(store, "org") == usd("1", "0")
    (row,) = rows(cli, "org", "--by", "budget")
    assert (row["budget"], row["usd"], row["credited_usd"], row["calls"]) == ("org/carol", "1.00", "0.40", 2)
    ledger = cli("budget", "export", "org").out
    (tmp_path / "org.md").write_text(ledger)
    assert "outage" in ledger and cli("check", "org.md").code == 0
    cli("budget", "set", "org", "--per", "month")
    assert spent_and_held(store, "org") == usd("1", "0")


def test_a_credit_gives_an_ancestor_nothing_that_its_period_did_not_pay(cli, store, url):
    book(store, "carol", "2026-03-02", Line("m", fee_nano=nano("3")))
    now = connect(url)
    spend(now, "ads", "5")
    result = cli("budget", "credit", "carol", "3", "--why", "refund")
    assert "org: not credited" in result.out
    assert [spent_and_held(now, name)[0] for name in ("carol", "search", "org")] == [0, 0, 5]


@pytest.mark.parametrize("caps", [{"usd": "5"}, {"calls": 5}], ids=["dollars", "calls"])
@pytest.mark.parametrize(("bill", "spent"), [("1", "1"), ("4", "2")])
def test_a_process_that_wakes_after_a_credit_adds_only_what_passed_its_hold(url, caps, bill, spent):
    clock = Clock("2026-03-10T12:00Z")
    sleeper, admin = (clock.store(connect(url).database) for _ in range(2))
    set_budget(admin, "org", **caps)
    set_budget(admin, "org/team", **caps, parent="org")
    held = hold(sleeper, "org/team", "3")
    clock.set("2026-03-10T13:00Z")
    with admin.transaction() as transaction:
        assert credit_budget(transaction, "org/team", nano("2"), "billed less", "tester") == ["org/team", "org"]
    settle(held, bill)
    with admin.transaction() as transaction:  # As if the commit had been in doubt, and so is tried again.
        transaction.settle(list(sleeper._settlements))
    sleeper.flush()
    assert spent_and_held(admin, "org/team") == spent_and_held(admin, "org") == usd(spent, "0")


def test_a_credit_for_earlier_days_makes_no_room_in_a_shorter_period(url):
    clock = Clock("2026-03-10T12:00Z")
    store = clock.store(connect(url).database)
    set_budget(store, "team", "5", per="month")
    book(store, "team", "2026-03-02", Line("m", fee_nano=nano("3")))
    with store.transaction() as transaction:
        credit_budget(transaction, "team", nano("3"), "refund", "tester")
    book(store, "team", "2026-03-10T13:00", Line("m", fee_nano=nano("1")))
    clock.set("2026-03-10T14:00Z")
    for per in ("day", "week", "month"):
        set_budget(store, "team", "5", per=per)
        assert spent_and_held(store, "team") == usd("1", "0")


def test_archiving_moves_calls_to_a_file_and_changes_no_total(cli, store, tmp_path):
    for day in ("03-02", "03-31", "04-02"):
        book(store, "carol", f"2026-{day}", Line("m", GPT, 1000), tags={"repo": day})
    before = rows(cli, "org", "--by", "repo,day,budget")
    assert "moved 2 calls" in cli("budget", "archive", "old.jsonl", "--until", "2026-03").out
    archived = [json.loads(line) for line in (tmp_path / "old.jsonl").read_text().splitlines()]
    assert [(call["tags"], call["usd"]) for call in archived] == [
        ({"repo": d}, "0.002500001") for d in ("03-02", "03-31")
    ]
    assert store.read("SELECT COUNT(*) FROM calls")[1] == [(1,)]
    assert rows(cli, "org", "--by", "repo,day,budget") == before
    exported = cli("budget", "export", "carol")
    (tmp_path / "carol.md").write_text(exported.out)
    assert "Spent **$0.007500003**" in exported.out and cli("check", "carol.md").code == 0
    assert "have been archived" in cli("spend", "org", "--by", "call").err
    assert "name a new file" in cli("budget", "archive", "old.jsonl", "--until", "2026-04").err
    assert "have ended" in cli("budget", "archive", "new.jsonl", "--until", "2999-01").err


def test_too_many_calls_to_list_are_exported_as_exact_sums(cli, store, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MAX_LISTED_CALLS", 10)
    for minute in range(30):
        lines = Line("m", GPT, 7 + minute), Line("n", GPT, output_tokens=3)
        book(store, "ads", f"2026-03-02T0{minute % 2}:{minute:02}", *lines)
    result = cli("budget", "export", "org", "--period", "2026-03-02")
    (tmp_path / "march.md").write_text(result.out)
    assert (result.code, result.out.count("summed"), cli("check", "march.md").code) == (0, 4, 0)
    (row,) = rows(cli, "org", "--by", "day")
    assert f"Spent **${Decimal(row['usd']):.9f}**" in result.out
    assert "30 model calls" in cli("report", "march.md").out
    assert rows(cli, "--ledger", "march.md") == rows(cli, "org")


def test_calls_are_not_left_out_after_the_clock_steps_back(cli, store):
    book(store, "Org", "2999-01-01", Line("m", fee_nano=nano("2")))
    assert "Spent **$2.000000000**" in cli("budget", "export", "Org").out
    assert dollars_by(cli, "model", "Org") == {"m": "2.00"}
    assert len(rows(cli, "Org", "--by", "call")) == 1


def test_calls_that_were_deleted_by_hand_are_missed(cli, store):
    book(store, "Org", "2026-03-02", Line("m", fee_nano=nano("2")))
    with store.transaction() as transaction:
        transaction.database.execute("DELETE FROM calls")
    assert "1 calls of 'Org' on 2026-03-02 have been deleted" in cli("budget", "export", "Org").err
    cli("budget", "archive", "old.jsonl", "--until", "2026-03-02")
    assert "Spent **$2.000000000**" in cli("budget", "export", "Org").out


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("rows_gone", [*schema._TABLES, "spendgate_schema", "budgets WHERE name = 'search'"])
def test_no_command_crashes_after_rows_were_deleted_by_hand(cli, store, rows_gone):
    book(store, "carol", "2026-03-02", Line("m", fee_nano=nano("2")))
    hold(store, "carol", "1")
    with store.transaction() as transaction:
        transaction.database.execute(f"DELETE FROM {rows_gone}")
    for command in ("budget show", "budget export", "spend --by budget", "budget set --per day", "token create"):
        result = cli(*command.split(), "carol")
        assert result.code == 0 or result.err.startswith("spendgate: ")


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("spend nobody", "no budget named"),
        ("spend org --by a|b", "--by takes"),
        ("spend org --by usd", "--by takes"),
        ("spend org --since 03/04/2026", "such as 2026-03"),
        ("spend org --until 9999-12-31", "such as 2026-03"),
        ("spend org --since 2026-04 --until 2026-03", "not after"),
        ("spend org --ledger a.md", "counted twice"),
        ("spend --by budget", "give one"),
        ("budget credit org 0 --why x", "above $0"),
        ("budget credit org 1", "--why"),
        ("budget export Org --period 2026-03-02", "never starts afresh"),
        ("budget archive a.jsonl --until 2026-03-02T10:00", "whole month or day"),
        ("budget set org --models ,", "1 to 100 models"),
        ("token create org --tag team", "KEY=VALUE"),
        ("token create org --tag model=x", "another key"),
        ("token create org --tag a=1 --tag A=2", "given twice"),
        ("token create org --tag a=" + "x" * 201, "1 to 200"),
        ("token create org" + "".join(f" --tag t{n}=x" for n in range(17)), "at most 16"),
    ],
    ids=lambda value: value[:40],
)
def test_bad_input_is_explained(cli, store, command, cause):
    result = cli(*command.split())
    assert (result.code, result.out, cause in result.err) == (2, "", True)


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("request_id", ["", "req"])
def test_overlapping_exports_are_refused_and_others_are_added(cli, store, tmp_path, request_id):
    def export_to(path, *args):
        (tmp_path / path).write_text(cli("budget", "export", *args).out)

    for cost, name in enumerate(("carol", "ads"), 1):
        book(store, name, "2026-03-02", Line("m", fee_nano=nano(cost)), request_id=request_id and request_id + name)
    export_to("earlier.md", "ads")
    book(store, "ads", "2026-03-03", Line("m", fee_nano=nano("4")))
    export_to("org.md", "org", "--period", "2026-03-02")
    for name in ("carol", "ads"):
        export_to(f"{name}.md", name)
    for pair in (("org.md", "carol.md"), ("ads.md", "earlier.md")):
        for command in (["report"], ["spend", "--ledger"]):
            result = cli(*command, *pair)
            assert (result.code, result.out, "overlap" in result.err) == (2, "", True)
    assert "$7.0000" in cli("report", "carol.md", "ads.md").out


def test_a_copy_of_a_ledger_and_a_run_inside_a_run_count_once(cli, spendgate, provider, tmp_path):
    inner = [*SPENDGATE, "run", "--max-usd", "1", "--", sys.executable, "-c", AGENT, "2"]
    assert spendgate("run", "--max-usd", "1", "--", *inner, env=provider.env).returncode == 0
    ledgers = state_folder() / "ledgers"
    shutil.copy(next(ledgers.glob("*.md")), ledgers / "copy.md")
    assert [(Decimal(row["usd"]), row["calls"]) for row in rows(cli)] == [(provider.bill, 2)]
    assert "counts each call once" in cli("report", *ledgers.glob("*.md")).err


def test_only_the_budgets_that_stand_for_blocks_are_unlisted(cli, store):
    for name in (f"block/job-{'a' * 16}", "block/mine"):
        set_budget(store, name, "1")
        set_budget(store, f"{name}/run", parent=name)
    listed = [each["budget"] for each in json.loads(cli("budget", "list", "--json").out)]
    assert [name for name in listed if name.startswith("block/")] == ["block/mine", "block/mine/run"]


def test_archiving_clears_what_killed_runs_left_and_keeps_what_is_still_needed(cli, store, tmp_path):
    (tmp_path / "unreadable.md").write_text("Not a ledger.")
    host = socket.gethostname() if store.database.remote else ""
    with store.transaction() as transaction:
        for name in ("gone.md", "unreadable.md"):
            row = name, f"ledger:{host}:{str(tmp_path / name)!a}"
            transaction.database.execute("INSERT INTO runs VALUES (?, ?, '', NULL)", row)
    assert "killed runs had left (1)" in cli("budget", "archive", "old.jsonl", "--until", "2026-03").out
    assert store.read("SELECT id FROM runs")[1] == [("unreadable.md",)]
