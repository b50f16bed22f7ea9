"""Ways to break the product, each with the rule that must catch it. They show that the simulation can fail."""

from unittest.mock import patch

from spendgate.budgets.admission import Balance
from spendgate.budgets.amounts import Caps
from spendgate.budgets.records import ASSUMED, UNSENT
from spendgate.budgets.store.transaction import Transaction
from spendgate.gate import gate, named
from spendgate.gate.budget import Hold
from spendgate.gate.exchange import Exchange
from spendgate.gate.outages import Outage
from spendgate.gate.waiting import Waiting
from spendgate.ledger.rows import ALLOWANCE
from spendgate.ledger.run import RunLedger
from spendgate.metering.openai.chat import ChatCall
from spendgate.runs import recovery


def around(owner, name, broken):
    """Replace a function by `broken`, which is given the real one first."""
    real = getattr(owner, name)
    return patch.object(owner, name, lambda *args, **options: broken(real, *args, **options))


def ignore_holds(decide, balances, demand, **options):
    return decide([Balance(balance.name, balance.caps, balance.spent) for balance in balances], demand, **options)


def release_the_unknown(settle, hold, outcome, **options):
    return settle(hold, UNSENT if outcome == ASSUMED else outcome, **options)


def ignore_n(read, call, fields):
    read(call, {name: value for name, value in fields.items() if name != "n"})


def send_the_limit_as_asked(body, exchange):
    body(exchange)
    return exchange.call.body(None)


def keep_the_hold_of_a_leaver(withdraw, gate, reservation):
    if not reservation.hold:
        withdraw(gate, reservation)


def skip_calls_in_flight(completed, ledger, entries):
    return completed(ledger, [entry for entry in entries if entry.state != "assumed" or entry.label == ALLOWANCE])


def leave_out_the_allowance(completed, ledger, entries):
    return completed(ledger, [entry for entry in entries if entry.label != ALLOWANCE])


def keep_the_first_caps(read, store, transaction, budgets):
    before = {each: each.caps for budget in budgets for each in budget.chain if each.is_named and each.stored}
    update = read(store, transaction, budgets)

    def update_all_but_the_caps():
        now = update()
        for budget, caps in before.items():
            budget.caps = caps
        return now

    return update_all_but_the_caps


def misprint_a_row(render, ledger):
    return [b"".join(render(ledger)).replace(b"| gpt-", b"| GPT-")]


def do_nothing(*_):
    pass


MUTANTS = {
    "holds are not counted": ("overspent", (gate, "decide", ignore_holds)),
    "n is ignored": ("overspent", (ChatCall, "_read", ignore_n)),
    "the lowered limit is not sent": ("overspent", (Exchange, "body", send_the_limit_as_asked)),
    "a torn stream is released": ("under-recorded", (Hold, "settle", release_the_unknown)),
    "holds are not written": ("under-recorded", (Transaction, "hold", do_nothing)),
    "recovery forgets calls in flight": ("under-recorded", (recovery, "_completed", skip_calls_in_flight)),
    "recovery forgets the allowance": ("under-recorded", (recovery, "_completed", leave_out_the_allowance)),
    "a call is sent past the allowance": ("under-recorded", (Caps, "admits", lambda *_: True)),
    "a lowered cap is not read again": ("overspent", (named, "read", keep_the_first_caps)),
    "an outage is paid for": ("paid for an outage", (Outage, "take_paid_try", do_nothing)),
    "a client that left keeps its hold": ("leaked", (gate.Gate, "_withdraw", keep_the_hold_of_a_leaver)),
    "waiters are overtaken": ("overtaken", (Waiting, "line_ahead", do_nothing)),
    "a settlement wakes nobody": ("starved", (Waiting, "room_freed", do_nothing)),
    "a row differs from its seal": ("bad ledger", (RunLedger, "render", misprint_a_row)),
}
