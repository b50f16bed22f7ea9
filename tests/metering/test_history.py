"""A request that extends an earlier one is bounded only on what is new."""

import tracemalloc

import pytest

from spendgate.metering.meter import Meter
from tests.metering.driver import charged, opened, user

LONG = "word " * 8000
MARK = {"cache_control": {"type": "ephemeral"}}
ANSWER = {"role": "assistant", "content": "Done."}
PDF = {"type": "document", "source": {"type": "file", "file_id": "file_1"}}
LINKED = {"type": "document", "source": {"type": "url", "url": "https://example.com/a.pdf"}}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def tool(name):
    return {"name": name, "description": name * 2000}


def settle(call, input_tokens=10_000):
    charged(call, {"usage": {"input_tokens": input_tokens, "output_tokens": 5}})


def recalled(earlier, later):
    """The later request's bound on its input, once the earlier has been billed 10,000 tokens; None if it is no help."""
    meter = Meter()
    settle(opened("messages", meter=meter, **earlier))
    call = opened("messages", meter=meter, **later)
    return call.demand.fixed_tokens if call.recall() else None


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ([user(LONG)], [user(LONG)]),
        ([user([text(LONG, **MARK)])], [user(LONG), ANSWER, user([text("Go on.", **MARK)])]),
        ([user(LONG)], [user([text(LONG), text("Go on.")])]),
        ([user([text(LONG)])], [{"content": [{"text": LONG, "type": "text"}], "role": "user"}, ANSWER]),
        ([user([PDF])], [user([PDF]), ANSWER]),
    ],
    ids=["a retry", "a moving marker", "a block added to the last message", "keys in another order", "an old file"],
)
def test_these_extend_the_earlier_request(earlier, later):
    assert 10_000 < recalled({"messages": earlier}, {"messages": later}) < 10_250


@pytest.mark.parametrize(
    "later",
    [
        {"messages": [user("!" + LONG), ANSWER]},
        {"messages": [{"role": "assistant", "content": LONG}]},
        {"messages": [user(LONG)], "model": "claude-opus-5-6"},
        {"messages": [user(LONG)], "base_url": "http://127.0.0.1:10"},
        {"messages": [user(LONG)], "thinking": {"type": "adaptive"}},
        {"messages": [user(LONG), ANSWER, user([PDF])]},
    ],
    ids=["edited text", "another role", "another model", "another host", "thinking turned on", "a new file"],
)
def test_these_do_not(later):
    assert recalled({"messages": [user(LONG)]}, later) is None


def test_a_file_behind_a_url_may_have_grown():
    assert recalled({"messages": [user([LINKED])]}, {"messages": [user([LINKED]), ANSWER]}) is None


def test_inserted_tools_and_changed_system_text_count_by_their_bytes():
    earlier = {"messages": [user(LONG)], "tools": [tool("a"), tool("c")], "system": "Today is Monday."}
    assert 14_000 < recalled(earlier, earlier | {"tools": [tool("a"), tool("b"), tool("c"), tool("c")]}) < 15_500
    assert 13_000 < recalled(earlier, earlier | {"system": "x" * 3000}) < 14_500


def test_a_new_image_counts_by_its_ceiling():
    image = {"type": "image", "source": {"type": "base64", "data": "A" * 90_000}}
    assert 14_784 < recalled({"messages": [user(LONG)]}, {"messages": [user(LONG), user([image])]}) < 15_200


def test_a_counting_endpoint_that_counted_too_low_is_not_asked_again():
    meter = Meter()
    call = opened("messages", LONG, meter=meter)
    call.counted(200, b'{"input_tokens": 7000}')
    settle(call)
    assert opened("messages", "Another.", meter=meter).count_request() is None


@pytest.mark.parametrize("answer", [(0, b""), (429, b"{}"), (200, b"<html>"), (200, b'{"input_tokens": 0}')])
def test_a_failed_count_changes_nothing(answer):
    call = opened("messages", LONG)
    before = call.demand
    call.counted(*answer)
    assert call.demand == before


def test_memory_stays_bounded_however_many_conversations_pass():
    meter = Meter()
    meter.prices.preload()
    tracemalloc.start()
    for n in range(300):
        settle(opened("messages", f"{n} {LONG * 5}", meter=meter))
    kept_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept_bytes < 16 * 2**20
