import pytest
from hypothesis import given
from hypothesis import strategies as st

from spendgate.budgets.admission import Balance, Demand, Granted, NoRoom, Wait, decide
from spendgate.budgets.amounts import Amount, Caps
from spendgate.budgets.value import replace

# One nano-dollar an output token and free input, so that a cap reads as room.
CALL = Demand(fixed_nano=0, fixed_tokens=10, output_rate=1_000_000, requested=128_000)


def balance(cap, spent=0, held=0):
    return Balance("run", Caps(cap), Amount(spent), Amount(held))


@pytest.mark.parametrize(
    ("room", "limit"),
    [(128_000, 128_000), (127_999, 32_000), (50_000, 25_000), (20_000, 16_384), (16_383, 16_383), (1024, 1024)],
)
def test_the_limit_follows_the_room(room, limit):
    assert decide([balance(room)], CALL) == Granted(limit)


def test_less_than_the_floor_is_refused_with_what_was_needed():
    short = balance(1023)
    assert decide([short], CALL) == NoRoom(short, 0, 1024)


def test_a_call_waits_only_if_settling_could_make_room():
    assert decide([balance(None), balance(20_000, held=19_500)], CALL) == Wait((1,))
    assert isinstance(decide([balance(20_000, spent=19_500, held=400)], CALL), NoRoom)
    assert decide([balance(20_000, held=15_000)], CALL, may_wait=False) == Granted(5000)


def test_a_call_in_flight_is_never_waited_on_for_the_call_limit():
    busy = Balance("run", Caps(model_calls=1), held=Amount(model_calls=1))
    assert decide([busy], CALL) == NoRoom(busy, 2, 1)


def test_a_call_alone_takes_all_the_room_down_to_the_providers_minimum():
    assert decide([balance(100_000)], CALL, alone=True) == Granted(100_000)
    assert decide([balance(16)], replace(CALL, minimum=16), alone=True) == Granted(16)
    assert isinstance(decide([balance(15)], replace(CALL, minimum=16), alone=True), NoRoom)


def test_zero_means_none_but_a_free_model_needs_no_money():
    assert isinstance(decide([balance(0)], CALL), NoRoom)
    assert decide([balance(0)], replace(CALL, output_rate=0)) == Granted(128_000)


def test_a_call_without_a_price_is_refused_only_under_a_dollar_limit():
    unpriced = replace(CALL, unpriced="no price")
    assert decide([balance(10**9)], unpriced).reason == "no price"
    assert decide([Balance("run", Caps(tokens=10**6))], unpriced) == Granted(128_000)


sizes = st.integers(0, 200_000)
amounts = st.builds(Amount, sizes, sizes, st.integers(0, 3), st.integers(0, 3))
caps = st.builds(Caps, *[st.none() | st.integers(0, 10**6)] * 2, *[st.none() | st.integers(0, 9)] * 2)
lines = st.tuples(sizes, sizes, st.integers(0, 10**8), sizes, st.integers(1, 8), st.integers(1, 2000))
demands = lines.map(lambda fields: Demand(*fields))


@given(st.lists(st.builds(Balance, st.just("b"), caps, amounts, amounts), max_size=3), demands, st.booleans())
def test_whatever_is_granted_fits_every_cap(balances, demand, alone):
    verdict = decide(balances, demand, alone=alone)
    if isinstance(verdict, Granted):
        assert demand.floor(alone) <= verdict.limit <= demand.requested
        for each in balances:
            for cap, used, needed in zip(each.caps, each.spent.plus(each.held), demand.at(verdict.limit), strict=True):
                assert cap is None or needed == 0 or used + needed <= cap
    elif isinstance(verdict, Wait):
        assert any(balances[position].held[:2] != (0, 0) for position in verdict.short)
    else:
        used = verdict.balance.spent.plus(verdict.balance.held)
        assert used[verdict.limit] + verdict.needed > verdict.balance.caps[verdict.limit]
