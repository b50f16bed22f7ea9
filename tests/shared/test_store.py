"""What every store does. Each test runs on memory, SQLite and PostgreSQL."""

import itertools
from datetime import date, timedelta
from decimal import Decimal

import pytest

from spendgate.budgets.amounts import UNLIMITED
from spendgate.budgets.records import ASSUMED, REJECTED, UNSENT
from spendgate.budgets.store import admin, schema, tokens
from spendgate.budgets.store.connections import database_at
from spendgate.budgets.store.history import read_history
from spendgate.budgets.store.store import Store
from spendgate.budgets.store.transaction import OpenRun, Posting
from spendgate.budgets.value import replace
from spendgate.errors import BudgetExceeded, StoreError, UsageError
from spendgate.runs.run import open_run
from tests.shared.helpers import Clock, balance, hold, nano, new_token, set_budget, settle, spend, spent_and_held, usd


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def stores(request, clock):
    """Two processes' views of one store."""
    url = request.getfixturevalue(f"{request.param}_url")
    first = database_at(url)
    return clock.store(first), clock.store(first if request.param == "memory" else database_at(url))


@pytest.fixture
def store(stores):
    return stores[0]


def costs(store, name, day=None):
    return [entry.amount.nano_usd for entry in read_history(store, name, day).entries(with_in_flight=True)]


def budget_of(store, secret):
    digest = tokens.digest_of(tokens.viewing_key(secret))
    return next((token.budget for token in tokens.live_tokens(store, [digest]).values()), None)


def test_a_hold_blocks_another_process_until_it_settles_for_less(stores):
    ours, theirs = stores
    set_budget(ours, "team", "1")
    first = hold(ours, "team", "0.80")
    with pytest.raises(BudgetExceeded):
        hold(theirs, "team", "0.30")

    settle(first, "0.25")
    ours.flush()
    hold(theirs, "team", "0.75")
    assert spent_and_held(ours, "team") == usd("0.25", "0.75")


def test_a_call_is_held_against_every_ancestor_or_none(store):
    set_budget(store, "company", "1")
    set_budget(store, "team", "5", parent="company")
    set_budget(store, "job", "5", parent="team")
    hold(store, "job", "0.70")
    with pytest.raises(BudgetExceeded, match="'company'"):
        hold(store, "job", "0.70")
    assert {spent_and_held(store, name) for name in ("company", "team", "job")} == {usd("0", "0.70")}


@pytest.mark.parametrize(("outcome", "spent", "calls"), [(ASSUMED, "0.40", 1), (REJECTED, "0", 1), (UNSENT, "0", 0)])
def test_how_a_call_ends_decides_what_it_is_charged(store, outcome, spent, calls):
    set_budget(store, "team", "1")
    hold(store, "team", "0.40").settle(outcome)
    assert spent_and_held(store, "team") == usd(spent, "0")
    assert balance(store, "team").spent.model_calls == len(costs(store, "team")) == calls


def test_a_limit_on_calls_counts_those_in_flight(store):
    set_budget(store, "team", calls=2)
    spend(store, "team", "1")
    hold(store, "team", "1")
    with pytest.raises(BudgetExceeded, match="max_model_calls 2"):
        hold(store, "team", "1")


def test_a_repeated_settlement_is_booked_once(store):
    set_budget(store, "team", "1")
    held = hold(store, "team", "0.50")
    settle(held, "0.10")
    store.flush()
    store.settle(replace(held.posting, entry=held.entry, amount=held.entry.amount))
    assert spent_and_held(store, "team") == usd("0.10", "0")


def test_a_failed_transaction_leaves_nothing_and_loses_no_settlement(store):
    set_budget(store, "team", "1")
    settle(hold(store, "team", "0.50"), "0.10")
    with pytest.raises(ZeroDivisionError), store.transaction() as transaction:
        admin.remove_budget(transaction, "team")
        raise ZeroDivisionError
    assert spent_and_held(store, "team") == usd("0.10", "0")


def test_a_dead_process_is_charged_in_full_within_15_s_and_a_slow_one_keeps_its_hold(stores, clock):
    slow, dead = stores
    set_budget(slow, "team", "1")
    slow_call = hold(slow, "team", "0.30")
    hold(dead, "team", "0.50")
    for _ in range(5):
        clock.now += 3
        slow.flush()
    assert spent_and_held(slow, "team") == usd("0.50", "0.30")

    settle(slow_call, "0.01")
    assert spent_and_held(slow, "team") == usd("0.51", "0")
    assert sorted(costs(slow, "team")) == [nano("0.01"), nano("0.50")]


def test_a_process_that_was_only_frozen_still_settles_for_the_real_cost(stores, clock):
    frozen, other = stores
    set_budget(frozen, "team", "1")
    call = hold(frozen, "team", "0.50")
    clock.now += 60
    spend(other, "team", "0.20")
    settle(call, "0.01")
    assert spent_and_held(frozen, "team") == usd("0.21", "0")


def test_a_call_that_spans_midnight_is_charged_once_to_the_day_that_held_it(store, clock):
    clock.set("2026-05-13T23:59:58+09:00")
    set_budget(store, "daily", "1", per="day", timezone="Asia/Tokyo")
    spanning = hold(store, "daily", "1")
    with pytest.raises(BudgetExceeded, match="resets at 2026-05-14 00:00 Asia/Tokyo"):
        hold(store, "daily", "0.10")

    clock.now += 2
    settle(spanning, "0.90")
    spend(store, "daily", "1")
    assert spent_and_held(store, "daily") == usd("1", "0")
    assert (costs(store, "daily", date(2026, 5, 13)), costs(store, "daily")) == ([nano("0.90")], [nano("1")])


@pytest.mark.parametrize(("midnight", "hours"), [("2026-03-08T00:00-05:00", 23), ("2026-11-01T00:00-04:00", 25)])
def test_a_day_on_which_the_clocks_change_resets_once_at_local_midnight(store, clock, midnight, hours):
    clock.set(midnight)
    set_budget(store, "daily", "1", per="day", timezone="America/New_York")
    spend(store, "daily", "1")
    clock.now += hours * 3600 - 0.001
    with pytest.raises(BudgetExceeded):
        hold(store, "daily", "1")
    clock.now += 0.002
    hold(store, "daily", "1")


def test_a_refusal_names_the_budget_that_ran_out_and_when_it_resets(store):
    set_budget(store, "monthly", "2", per="month", timezone="Europe/Paris")
    set_budget(store, "job", "100", parent="monthly")
    spend(store, "job", "1.90")
    with pytest.raises(BudgetExceeded) as refusal:
        hold(store, "job", "0.30")
    expected = {"budget": "monthly", "cap": 2, "spent": Decimal("1.9"), "needed": Decimal("0.3")}
    assert refusal.value.details.items() >= (expected | {"resets": "2026-06-01 00:00 Europe/Paris"}).items()


def test_a_change_takes_effect_on_the_next_call_and_is_recorded(stores):
    owner, agent = stores
    set_budget(owner, "team", "5")
    spend(agent, "team", "5")
    set_budget(owner, "team", "10")
    spend(agent, "team", "1")
    set_budget(owner, "team", "2")
    with pytest.raises(BudgetExceeded, match=r"\$6.00 spent"):
        hold(agent, "team", "0.01")
    with owner.transaction() as transaction:
        assert [change.settings.caps[0] for change in admin.changes(transaction, "team")] == [5e9, 10e9, 2e9]


def test_a_pinned_run_gets_no_more_than_it_started_with(store):
    set_budget(store, "team", "1")
    run = open_run(store=store, shared=["team"], pin=True).budget
    set_budget(store, "team", "100")
    with pytest.raises(BudgetExceeded, match="as this run found it"):
        hold(store, run, "2")
    hold(store, "team", "2")


def test_changing_the_period_or_zone_counts_the_same_calls_again(store, clock):
    clock.set("2026-05-04T12:00Z")
    set_budget(store, "team", "50", per="day")
    for moment, cost in (("2026-05-04T12:00Z", "1"), ("2026-05-12T20:00Z", "2"), ("2026-05-13T12:00Z", "4")):
        clock.set(moment)
        spend(store, "team", cost)
    in_flight = hold(store, "team", "16")
    for per, timezone, spent in (("month", "UTC", 7), ("week", "UTC", 6), ("day", "Asia/Tokyo", 6), (None, "UTC", 7)):
        set_budget(store, "team", "50", per=per, timezone=timezone)
        assert spent_and_held(store, "team") == (spent, 16)

    settle(in_flight, "8")
    assert spent_and_held(store, "team") == (15, 0)
    set_budget(store, "team", "50", per="day")
    assert spent_and_held(store, "team") == (12, 0)


def test_under_a_new_parent_earlier_calls_stay_with_the_old_one(store):
    set_budget(store, "old", "9")
    set_budget(store, "new", "9")
    set_budget(store, "job", parent="old")
    in_flight = hold(store, "job", "3")
    set_budget(store, "job", parent="new")
    settle(in_flight, "1")
    spend(store, "job", "2")
    assert [spent_and_held(store, name) for name in ("old", "new", "job")] == [(1, 0), (2, 0), (3, 0)]


@pytest.mark.parametrize(("parent", "cause"), [("a", "own ancestor"), ("c", "own ancestor"), ("z", "no budget named")])
def test_a_cycle_or_a_missing_parent_is_refused(store, parent, cause):
    set_budget(store, "a", "1")
    for above, name in itertools.pairwise("abc"):
        set_budget(store, name, parent=above)
    with pytest.raises(UsageError, match=cause):
        set_budget(store, "a", "1", parent=parent)


def test_removing_a_budget_orphans_nothing_and_forgets_nothing(store):
    set_budget(store, "team", "5")
    set_budget(store, "job", "2", parent="team")
    token, in_flight = new_token(store, "job"), hold(store, "job", "2")
    with pytest.raises(UsageError, match=r"parent of.*'job'"), store.transaction() as transaction:
        admin.remove_budget(transaction, "team")
    with store.transaction() as transaction:
        assert admin.remove_budget(transaction, "job") == 1
    with pytest.raises(BudgetExceeded, match="'job' has been removed"):
        hold(store, "job", "0.01")

    settle(in_flight, "1.50")
    assert costs(store, "job") == [nano("1.50")]
    set_budget(store, "job", "2", per="day")
    assert spent_and_held(store, "job") == spent_and_held(store, "team") == usd("1.50", "0")
    assert budget_of(store, token) is None


def test_a_token_is_good_until_it_expires_or_is_revoked(store, clock):
    set_budget(store, "team", "1")
    brief, revoked, lasting = (new_token(store, "team", life) for life in (timedelta(hours=1), None, None))
    clock.now += 3599
    assert {budget_of(store, token) for token in (brief, revoked, lasting)} == {"team"}
    clock.now += 1
    with store.transaction() as transaction:
        tokens.revoke_token(transaction, revoked)
    assert [budget_of(store, token) for token in (brief, revoked, lasting, "sg-guess")] == [None, None, "team", None]


def test_text_stays_text(store):
    label = "'); DROP TABLE holds; -- %s ? (?, ?) \\ \x00 é"
    set_budget(store, "équipe/a", "1")
    settle(hold(store, "équipe/a", "0.10", label), "0.10")
    assert [entry.label for entry in read_history(store, "équipe/a").entries(with_in_flight=True)] == [label]
    with pytest.raises(BudgetExceeded, match="has been removed"):
        hold(store, label + "\udcff", "0.10")


def test_an_absurd_bill_stops_its_budget_and_jams_no_other(store):
    set_budget(store, "unlucky", "1000")
    set_budget(store, "other", "1")
    settle(hold(store, "unlucky", "1"), "1e15")
    spend(store, "other", "1")
    with pytest.raises(BudgetExceeded):
        hold(store, "unlucky", "0.01")


def test_thousands_of_calls_in_one_transaction_are_all_booked_and_read_back(store):
    set_budget(store, "team", "100")
    model = hold(store, "team", "0.01").posting
    postings = [replace(model, call_id=f"call {number}") for number in range(4500)]
    with store.transaction() as transaction:
        transaction.hold(postings)
        transaction.settle(postings)
    assert spent_and_held(store, "team") == usd("45", "0.01")
    assert costs(store, "team") == [nano("0.01")] * 4501


def test_a_history_is_of_one_moment_however_long_it_takes_to_read(store, clock):
    set_budget(store, "team", "1")
    first = hold(store, "team", "1")
    history = read_history(store, "team")
    clock.now += 1
    settle(first, "0.10")
    spend(store, "team", "0.90")
    assert [entry.amount.nano_usd for entry in history.entries(with_in_flight=True)] == [nano("1")]


def test_a_run_that_never_closed_comes_back_with_its_calls(stores):
    ours, theirs = stores
    set_budget(ours, "team", "1")
    entry = hold(ours, "team", "0.25").worst
    run = OpenRun("run-1", UNLIMITED, 1.5)
    with ours.transaction() as transaction:
        assert transaction.resume_run("key", *run) == (run, [])
        transaction.hold([Posting("call", entry, entry.amount, ("run-1",), ())])
    with theirs.transaction() as transaction:
        assert transaction.unclosed_run("key") == (run, [entry])
        transaction.forget_run("run-1")
        assert transaction.unclosed_run("key") is None


def test_a_settlement_replaces_its_journalled_hold_and_a_late_repeat_leaves_nothing(store):
    set_budget(store, "team", "1")
    held = replace(hold(store, "team", "0.25").posting, call_id="call", runs=("run-1",), budgets=())
    settled = replace(held, entry=replace(held.entry, state="settled"))
    with store.transaction() as transaction:
        transaction.resume_run("key", "run-1", UNLIMITED, 1.5)
        transaction.hold([held])
        transaction.settle([settled])
        assert transaction.unclosed_run("key")[1] == [settled.entry]
        transaction.forget_run("run-1")
        transaction.settle([settled])
        assert transaction.database.execute("SELECT * FROM journal") == []


def test_a_store_from_a_newer_release_is_refused(store):
    with store.transaction() as transaction:
        transaction.database.execute("UPDATE spendgate_schema SET version = ?", (schema.VERSION + 1,))
    with pytest.raises(StoreError, match=f"format version {schema.VERSION + 1}.*upgrade spendgate"):
        set_budget(Store(store.database), "team", "1")
