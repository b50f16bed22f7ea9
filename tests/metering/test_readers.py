"""Replies, however the network splits them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spendgate.errors import BudgetExceeded
from spendgate.testing import Reply, ToolCall
from tests.metering.driver import DIALECTS, EVENTS, JSON, Capped, cost, opened, read, request, sse
from tests.metering.shapes import mutated

TRICKY = 'He wrote "usage": {"prompt_tokens": 1}\n\ndata: [DONE] \\ } 語'
TWO_TOOLS = Reply(TRICKY, reasoning_tokens=3, tool_calls=[ToolCall("first_tool"), ToolCall("second_tool", {"a": 1})])


def exchange(dialect, reply=TWO_TOOLS, **fields):
    """A call, the provider's answer to it, and the bill for that."""
    run, asked = Capped("1", reply), request(dialect, **fields)
    call = run.meter.open(asked)
    return call, run.upstream(asked, asked.path, call.body(1000)), run.bill


def as_array(chunks):
    """Gemini's stream as it comes without `alt=sse`."""
    elements = (json.dumps(json.loads(chunk.removeprefix(b"data: ")), indent=1).encode() for chunk in chunks)
    return b"[" + b",\r\n".join(elements) + b"\n]"


def allowing(allowed):
    used = []

    def use_tools(count):
        if sum(used) + count > allowed:
            raise BudgetExceeded("budget exhausted at step 2")
        used.append(count)

    return use_tools, used


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_stream_is_relayed_unchanged_and_charged_the_same_wherever_it_is_split(dialect, newline):
    options = {"stream_options": {"include_usage": True}} if dialect == "chat" else {}
    call, answer, bill = exchange(dialect, stream=True, **options)
    stream = (b": comment\n\nevent: novelty\ndata: {}\n\n" + answer.body).replace(b"\n", newline)
    splits = [(stream[:cut], stream[cut:]) for cut in range(0, len(stream), 1 if newline == b"\n" else 7)]
    for chunks in (*splits, [bytes([byte]) for byte in stream]):
        use_tools, used = allowing(9)
        reader, got = read(call, *chunks, headers=EVENTS, limit=1000, use_tools=use_tools)
        assert (got, cost(reader.outcome.lines), sum(used)) == (stream, bill, 2)


def test_a_gemini_array_is_relayed_as_it_arrives_wherever_it_is_split():
    call, answer, bill = exchange("gemini", stream=True, query="")
    stream = as_array(answer.chunks)
    for chunks in (*((stream[:cut], stream[cut:]) for cut in range(len(stream))), [bytes([byte]) for byte in stream]):
        use_tools, used = allowing(9)
        reader, got = read(call, *chunks, limit=1000, use_tools=use_tools)
        assert (got, cost(reader.outcome.lines), sum(used)) == (stream, bill, 2)
    assert b"He wrote" in call.reader(200, JSON, 1000).feed(stream[: len(stream) // 2])


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_event_is_relayed_as_soon_as_it_is_whole(dialect):
    call, answer, _ = exchange(dialect, stream=True)
    reader = call.reader(200, EVENTS, 1000)
    for chunk in answer.chunks[:-2]:
        assert reader.feed(chunk) + (reader.release(None) if reader.pending_tool_calls else b"") == chunk


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_stream_torn_at_any_byte_is_charged_its_bill_or_its_hold(dialect):
    call, answer, bill = exchange(dialect, stream=True)
    for cut in range(0, len(answer.body), 3):
        outcome = read(call, answer.body[:cut], headers=EVENTS, limit=1000)[0].outcome
        assert outcome.state == "assumed" or cost(outcome.lines) == bill


def test_the_usage_chunk_that_we_asked_for_is_kept_from_the_client():
    call, answer, bill = exchange("chat", stream=True)
    reader, got = read(call, answer.body, headers=EVENTS)
    assert got == b"".join(chunk for chunk in answer.chunks if b'"choices":[]' not in chunk) != answer.body
    assert cost(reader.outcome.lines) == bill


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_streamed_tool_call_past_the_limit_is_withheld_and_the_usage_still_read(dialect):
    call, answer, bill = exchange(dialect, stream=True)
    reader, got = read(call, answer.body, headers=EVENTS, use_tools=allowing(1)[0])
    assert b"first_tool" in got and b"second_tool" not in got
    assert b"budget exhausted at step 2" in got.strip().splitlines()[-1]
    assert reader.refusal and cost(reader.outcome.lines) == bill


def test_a_gemini_array_that_we_end_is_still_json():
    call, answer, _ = exchange("gemini", stream=True, query="")
    for chunks in (answer.chunks, answer.chunks[-1:]):
        got = read(call, as_array(chunks), use_tools=allowing(0)[0])[1]
        assert json.loads(got)[-1]["error"]["message"] == "budget exhausted at step 2; the reply is withheld"


@pytest.mark.parametrize("dialect", DIALECTS)
def test_an_unstreamed_reply_with_too_many_tool_calls_is_withheld_and_charged(dialect):
    call, answer, bill = exchange(dialect)
    reader, got = read(call, answer.body, use_tools=allowing(1)[0])
    assert (got, reader.streamed, cost(reader.outcome.lines)) == (b"", False, bill) and reader.refusal
    assert read(call, answer.body, use_tools=allowing(2)[0])[1] == answer.body


def test_tool_calls_that_share_an_index_are_told_apart_by_id():
    calls = [{"index": 0, "id": name, "function": {"name": "look", "arguments": "{}"}} for name in "ab"]
    use_tools, used = allowing(9)
    stream = sse(*({"choices": [{"index": 0, "delta": {"tool_calls": [call]}}]} for call in calls))
    read(opened("chat", stream=True), stream, headers=EVENTS, use_tools=use_tools)
    assert sum(used) == 2


def test_a_running_usage_counts_only_once_the_reply_has_ended():
    def chunk(output, finish=None):
        choices = [{"index": 0, "delta": {"content": "a"}, "finish_reason": finish}]
        return {"choices": choices, "usage": {"prompt_tokens": 9, "completion_tokens": output}}

    call = opened("chat", stream=True)
    assert read(call, sse(chunk(1), chunk(2)), headers=EVENTS)[0].outcome.state == "assumed"
    reader, got = read(call, stream := sse(chunk(1), chunk(2), chunk(3, "stop")), headers=EVENTS)
    assert (reader.outcome.lines[0].output_tokens, got) == (3, stream)


def test_reasoning_that_a_server_reports_only_in_the_total_is_charged():
    reply = {"usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 915}}
    assert read(opened("chat"), reply)[0].outcome.lines[0].output_tokens == 905


def test_anthropic_usage_that_arrives_only_in_the_delta_replaces_the_zeros():
    start = {"type": "message_start", "message": {"usage": {"input_tokens": 0, "output_tokens": 0}}}
    usage = {"input_tokens": 40, "output_tokens": 7, "cache_read_input_tokens": None, "cache_creation_input_tokens": 90}
    usage["cache_creation"] = {"ephemeral_1h_input_tokens": 90}
    end = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage}
    outcome = read(opened("messages", stream=True), sse(start, end), headers=EVENTS)[0].outcome
    assert cost(outcome.lines) == 40 * 3000 + 7 * 15_000 + 90 * 6000


def test_a_reply_that_only_lenient_parsers_read_is_still_metered():
    reply = rb'{"logprob": -Infinity, "text": "\ud83d", "usage": {"prompt_tokens": 3, "completion_tokens": 4}}'
    assert read(opened("chat"), reply)[0].outcome.lines[0].tokens == 7


@pytest.mark.parametrize("text", ["a " * 9000, "語" * 9000, "x" * 9000])
@pytest.mark.parametrize("chunk_tokens", [1, 50])
@pytest.mark.parametrize("dialect", ["chat", "responses"])
def test_a_stream_that_stops_at_its_limit_is_not_cut(dialect, chunk_tokens, text):
    call, answer, bill = exchange(dialect, Reply(text, chunk_tokens=chunk_tokens), stream=True)
    reader, _ = read(call, *answer.chunks, headers=EVENTS, limit=1000)
    assert not reader.overrun and reader.outcome.hit_limit and cost(reader.outcome.lines) == bill


def test_thinking_that_is_reported_far_past_the_hold_is_booked():
    chunk = {"usageMetadata": {"promptTokenCount": 9, "thoughtsTokenCount": 355_987}}
    reader, _ = read(opened("gemini", stream=True), sse(chunk), headers=EVENTS, limit=8000)
    assert reader.overrun and reader.outcome.lines[0].output_tokens == 355_987


@given(st.sampled_from(DIALECTS), st.booleans(), st.data())
def test_a_reader_never_raises(dialect, stream, data):
    call, answer, _ = exchange(dialect, stream=stream)
    chunks = list(answer.chunks)
    for at, chunk in enumerate(chunks):
        if b"{" in chunk and (at > len(chunks) - 4 or data.draw(st.integers(0, 5)) == 0):
            document = mutated(json.loads(chunk[chunk.index(b"{") :]), data)
            chunks[at] = sse(document) if stream else document
    outcome = read(call, *chunks, headers=answer.headers, limit=1000)[0].outcome
    assert bool(outcome.lines) == (outcome.state == "settled")
    assert all(min(*line.counts, line.fee_nano) >= 0 for line in outcome.lines)
