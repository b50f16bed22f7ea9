"""Bounds and charges against the fake provider's own bill."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spendgate.testing import Reply, ToolCall, filler
from tests.metering.driver import DIALECTS, Capped, request, sent, user

EPHEMERAL = {"cache_control": {"type": "ephemeral"}}


def schemas(count, size):
    return [{"name": f"tool_{n}", "description": filler(size // 4), "parameters": {}} for n in range(count)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_completed_call_is_charged_exactly_its_bill(dialect, stream):
    run = Capped("2", Reply(tokens=300, reasoning_tokens=120, tool_calls=[ToolCall("look", {"at": "x"})]))
    for _ in range(2):  # The second reads the cache.
        turn = run.send(request(dialect, filler(3000), stream=stream, **(EPHEMERAL if dialect == "messages" else {})))
        assert turn.reader.outcome.state == "settled"
    assert run.fake.calls[1].usage.cache_read > 0
    assert run.spent == run.bill


def test_embeddings_are_charged_their_input_and_sent_without_a_limit():
    run = Capped("0.01")
    turn = run.send(request("embeddings", input=["river", "lake " * 500]))
    assert run.spent == run.bill > 0
    assert sent(turn.call, 0).keys() == {"model", "input"}


def test_token_arrays_are_bounded_by_their_length():
    turn = Capped("0.01").send(request("embeddings", input=[list(range(50_000, 51_000))] * 3))
    assert 3000 <= turn.call.demand.fixed_tokens < 3100


@given(st.sampled_from(DIALECTS), st.text(min_size=1, max_size=300), st.integers(1, 60), st.booleans())
def test_no_text_costs_more_than_its_hold(dialect, text, repeats, stream):
    run = Capped("0.25", Reply(tokens=10**6, chunk_tokens=4000))
    run.send(request(dialect, text * repeats, stream=stream))
    assert run.spent == run.bill <= run.cap


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
def test_one_huge_reply_uses_nearly_all_of_a_small_cap(dialect):
    run = Capped("0.05", Reply(tokens=10**6))
    turn = run.send(request(dialect, **({"max_tokens": 64_000} if dialect == "messages" else {})))
    assert turn.reader.outcome.hit_limit
    assert 0.95 * run.cap <= run.bill <= run.cap


def test_every_choice_is_held():
    run = Capped("0.25", Reply(tokens=10**6))
    run.send(request("chat", n=8))
    assert 0.95 * run.cap <= run.bill <= run.cap


def test_input_that_costs_more_than_is_left_is_refused_unsent():
    run = Capped("0.10")
    assert run.send(request("messages", filler(100_000))) is None
    assert run.bill == 0


def chat_loop(runs, conversations):
    histories = [[user(f"Task {n}. " + filler(2000))] for n in range(conversations)]
    while True:
        for history in histories:
            if not runs.send(request("chat", messages=history)):
                return
            history += [{"role": "assistant", "content": filler(300)}, user(filler(2000))]


@pytest.mark.parametrize("conversations", [1, 5])
def test_a_long_chat_loop_uses_most_of_its_cap_without_a_counting_endpoint(conversations):
    run = Capped("2", Reply(tokens=300), counting="off")
    chat_loop(run, conversations)
    assert 0.85 * run.cap <= run.bill == run.spent


@pytest.mark.parametrize("counting", ["on", "off", "rate-limited"])
def test_a_long_cached_loop_uses_three_quarters_of_its_cap(counting):
    run = Capped("2", Reply(tokens=300), counting=counting)
    system, history = [{"type": "text", "text": filler(10_000), **EPHEMERAL}], []
    while True:
        marked = user([{"type": "text", "text": filler(2000), **EPHEMERAL}])
        if not run.send(request("messages", system=system, messages=[*history, marked], max_tokens=32_000)):
            break
        history += [user(filler(2000)), {"role": "assistant", "content": filler(300)}]
    assert 0.75 * run.cap <= run.bill == run.spent


def test_a_chain_of_stored_responses_is_bounded_without_counting():
    run = Capped("0.25", Reply(tokens=1500), counting="off")
    previous = {}
    while turn := run.send(request("responses", filler(500), **previous)):
        previous = {"previous_response_id": json.loads(turn.got)["id"]}
    assert 0.7 * run.cap <= run.bill == run.spent


@pytest.mark.parametrize("dialect", ["responses", "messages", "gemini"])
def test_a_count_admits_a_prompt_whose_bytes_would_not_fit(dialect):
    asked = request(dialect, filler(40_000))
    assert Capped("0.2", counting="rate-limited").send(asked) is None
    assert Capped("0.2").send(asked)


def test_a_missing_counting_endpoint_is_asked_once():
    run = Capped("0.01", counting="off")
    for n in range(3):
        run.send(request("messages", f"{n} " + filler(40_000)))
    assert len(run.fake.requests) == 1


@pytest.mark.parametrize("fault", [{"tear_after": 2}, {"error_after": 2}, {"no_usage": True}])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_streams_that_end_without_usage_are_charged_their_hold_and_stop_at_the_cap(dialect, fault):
    run = Capped("0.25", Reply(tokens=3000, **fault))
    while turn := run.send(request(dialect, stream=True)):
        assert turn.reader.outcome.state == "assumed"
    assert 0 < run.bill <= run.cap


def test_an_error_before_any_content_is_charged_the_reported_input():
    run = Capped("1", Reply(error_after=0))
    run.send(request("messages", stream=True))
    assert 0 < run.bill == run.spent


FIRST_CALLS = {
    "claude code": request(
        "messages",
        model="claude-opus-5-6",
        max_tokens=128_000,
        stream=True,
        thinking={"type": "adaptive"},
        output_config={"effort": "medium"},
        system=[{"type": "text", "text": filler(3000), **EPHEMERAL}],
        tools=schemas(22, 2000),
        messages=[user("hello there"), {"role": "system", "content": "Be brief.", "output_config": {"effort": "low"}}],
    ),
    "claude code, older model": request(
        "messages", max_tokens=32_000, thinking={"type": "enabled", "budget_tokens": 31_999}, tools=schemas(44, 2000)
    ),
    "claude code, search": request(
        "messages",
        model="claude-opus-5-6",
        max_tokens=128_000,
        tools=[{"type": "web_search_20250305", "name": "web_search", "max_uses": 8}],
    ),
    "codex": request(
        "responses",
        model="gpt-6.3-astra",
        stream=True,
        store=False,
        reasoning={"effort": "low"},
        input=[
            {
                "type": "additional_tools",
                "role": "developer",
                "tools": [{"type": "namespace", "tools": [{"type": "function", **s} for s in schemas(14, 2000)]}],
            },
            user([{"type": "input_text", "text": filler(7000)}]),
        ],
    ),
    "codex, with search": request("responses", filler(14_000), model="gpt-5.5", tools=[{"type": "web_search"}]),
    "gemini": request(
        "gemini",
        model="gemini-3.1-pro-preview-customtools",
        stream=True,
        tools=[{"functionDeclarations": schemas(20, 2000)}],
        generationConfig={"thinkingConfig": {"thinkingLevel": "HIGH", "includeThoughts": True}},
    ),
    "gemini, router": request("gemini", filler(750), model="gemini-3.5-flash-lite"),
    "opencode": request("responses", filler(7300), max_output_tokens=32_000, reasoning={"mode": "pro"}),
    "opencode, title": request("responses", model="gpt-5.4-nano", max_output_tokens=32_000, service_tier="flex"),
    "aider": request("messages", filler(2800), max_tokens=64_000, stream=True),
    "aider, OpenAI": request("chat", filler(2800), stream=True),
    "mini": request("messages", filler(900), model="claude-sonnet-4-6", max_tokens=128_000),
}


@pytest.mark.parametrize("agent", FIRST_CALLS)
def test_each_agents_first_call_gets_a_generous_reply_under_two_dollars(agent):
    run = Capped("2")
    turn = run.send(FIRST_CALLS[agent])
    assert turn.limit >= 16_384
    assert run.spent == run.bill
