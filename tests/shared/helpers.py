"""Budgets, calls and servers for the tests of this folder."""

import os
import sys
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple

from spendgate.budgets.admission import Demand
from spendgate.budgets.amounts import Caps, nano_up, to_usd
from spendgate.budgets.periods import period_at
from spendgate.budgets.records import Entry, Line, Outcome
from spendgate.budgets.store import admin, tokens
from spendgate.budgets.store.balances import BudgetSettings, read_settings
from spendgate.budgets.store.connections import database_at, open_store
from spendgate.budgets.store.store import Store
from spendgate.budgets.store.transaction import Charge
from spendgate.gate.budget import Budget
from spendgate.gate.gate import GATE
from spendgate.gate.named import named_budget

SPENDGATE = [sys.executable, "-m", "spendgate"]
CHAT = {"model": "gpt-4o", "max_tokens": 100, "messages": [{"role": "user", "content": "Count some sheep."}]}

# Makes CHAT's call as many times as its argument says, or until it is refused, and then prints the refusal.
AGENT = f"""
import json, os, sys, urllib.error, urllib.request
headers = {{"authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "content-type": "application/json"}}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
try:
    for _ in range(int(sys.argv[1])):
        urllib.request.urlopen(urllib.request.Request(url, json.dumps({CHAT}).encode(), headers)).read()
except urllib.error.HTTPError as error:
    print(json.load(error)["error"]["message"])
"""


def nano(usd):
    return nano_up(Decimal(usd))


class UnflushedStore(Store):
    """It writes settlements and renews its lease only when a test makes it, as if its process had stopped."""

    def flush_interval(self):
        return None


class Clock:
    """Stands in for a database's clock."""

    def __init__(self, moment="2026-05-13T12:00Z"):
        self.set(moment)

    def set(self, moment):
        self.now = datetime.fromisoformat(moment).timestamp()

    def store(self, database):
        begin, read = database.begin, database.read
        database.begin = lambda: begin() and self.now
        database.read = lambda *query: (self.now, read(*query)[1])
        return UnflushedStore(database)


def connect(url, *, background=False):
    """A connection of its own, as another process would have."""
    return (Store if background else UnflushedStore)(database_at(url))


def _store(store):
    return open_store(store) if isinstance(store, str) else store


def set_budget(store, name, usd=None, *, tokens=None, calls=None, tools=None, **settings):
    with _store(store).transaction() as transaction:
        admin.set_budget(
            transaction, name, BudgetSettings(Caps(usd and nano(usd), tokens, calls, tools), **settings), "tester"
        )


def new_token(store, name, lifetime=None):
    with _store(store).transaction() as transaction:
        return tokens.create_token(transaction, name, lifetime)[0]


def balance(store, name):
    with _store(store).transaction() as transaction:
        return transaction.lineages([name])[name].balance


def spent_and_held(store, name):
    found = balance(store, name)
    return to_usd(found.spent.nano_usd), to_usd(found.held.nano_usd)


def usd(*amounts):
    return tuple(map(Decimal, amounts))


class Fee(NamedTuple):
    """A call whose worst case is a fixed price."""

    demand: Demand
    model: str = "flat"
    label: str = ""

    def worst_case(self, limit):
        return (Line(self.model, fee_nano=self.demand.fixed_nano),)


def hold(store, budget, worst_usd, label=""):
    """Against a budget, or the named budget of that name."""
    if isinstance(budget, str):
        budget = Budget("run", parents=[named_budget(store, budget)])
    quote = Fee(Demand(nano(worst_usd), 0, 0, 0), label=label)
    return GATE.reserve(budget, quote, may_wait=False).result()


def settle(held, cost_usd):
    held.settle(Outcome("settled", (Line("flat", fee_nano=nano(cost_usd)),)))


def spend(store, name, cost_usd):
    settle(hold(store, name, cost_usd), cost_usd)
    store.flush()


def book(store, name, at, *lines, **fields):
    """Record a call that was held at that moment, in UTC unless it says otherwise."""
    if isinstance(at, str):
        moment = datetime.fromisoformat(at)
        at = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    entry = Entry(1, at, "", lines, **fields)
    with store.transaction() as transaction:
        line = read_settings(transaction.database, [name])
        transaction.record([Charge(os.urandom(18).hex(), list(line), entry, entry.amount)])
        transaction.add_spend(
            {(each, period_at(at, s.per, s.timezone).start): entry.amount for each, s in line.items()}
        )
