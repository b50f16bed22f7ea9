"""The official SDKs take the fake provider for the real ones."""

import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import anthropic
import httpx2
import openai
import pytest
from google import genai

from spendgate.testing import FakeProvider, Reply, ToolCall, filler

HELLO = [{"role": "user", "content": "Hello there!"}]
BUSY = Reply("Let me look.", reasoning_tokens=30, tool_calls=[ToolCall("grep", {"for": "x" * 200})], chunk_tokens=2)


@pytest.fixture
def provider(monkeypatch):
    with FakeProvider() as provider:
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        yield provider


@pytest.fixture
def gpt(provider):
    with openai.OpenAI(max_retries=0) as client:
        yield client


@pytest.fixture
def claude(provider):
    with anthropic.Anthropic(max_retries=0) as client:
        yield client


@pytest.fixture
def gemini(provider):
    with genai.Client() as client:
        yield client


def test_a_call_is_billed_at_list_price_and_recorded(provider, gpt):
    provider.reply = Reply(tokens=100)
    completion = gpt.chat.completions.create(model="gpt-4o", messages=HELLO)
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (7, 100)
    assert provider.bill == Decimal("0.0010175")
    assert provider.requests[0].json["messages"] == HELLO
    assert provider.requests[0].headers["authorization"] == f"Bearer {provider.keys['openai']}"


def test_chat_streams_what_it_would_have_said_plainly(provider, gpt):
    provider.reply = BUSY
    plain = gpt.chat.completions.create(model="gpt-4o", messages=HELLO, n=2)
    with gpt.chat.completions.stream(model="gpt-4o", messages=HELLO, n=2, stream_options={"include_usage": True}) as s:
        streamed = s.get_final_completion()
    for completion in plain, streamed:
        assert [choice.message.content for choice in completion.choices] == [BUSY.text] * 2
        assert completion.choices[1].message.tool_calls[0].function.arguments == '{"for":"' + "x" * 200 + '"}'
        assert completion.usage.completion_tokens_details.reasoning_tokens == 60
    assert plain.usage == streamed.usage


def test_chat_streams_usage_only_on_request(gpt):
    chunks = list(gpt.chat.completions.create(model="gpt-4o", messages=HELLO, stream=True))
    assert chunks and not any(chunk.usage for chunk in chunks)


def test_responses_stream_and_bill_their_whole_chain(provider, gpt):
    provider.reply = BUSY
    with gpt.responses.stream(model="gpt-4o", input="Hello there!") as stream:
        first = stream.get_final_response()
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
    follow_up = {"model": "gpt-4o", "input": "More", "previous_response_id": first.id}
    second = gpt.responses.create(**follow_up)
    assert second.output_text == BUSY.text
    assert second.usage.input_tokens == first.usage.total_tokens + 5
    assert gpt.responses.input_tokens.count(**follow_up).input_tokens == second.usage.input_tokens


def test_embeddings_bill_only_input_and_models_are_listed_free(provider, gpt, claude, gemini):
    assert len(gpt.embeddings.create(model="text-embedding-3-small", input=[filler(30), filler(20)]).data) == 2
    assert "gpt-4o" in [model.id for model in gpt.models.list()]
    assert "claude-sonnet-4-5" in [model.id for model in claude.models.list()]
    assert "models/gemini-2.5-flash" in [model.name for model in gemini.models.list()]
    assert provider.bill == Decimal("0.000001")


def test_messages_stream_what_they_would_have_said_plainly(provider, claude):
    provider.reply = BUSY
    ask = {"model": "claude-sonnet-4-6", "messages": HELLO}
    plain = claude.messages.create(**ask, max_tokens=500)
    with claude.messages.stream(**ask, max_tokens=500) as stream:
        streamed = stream.get_final_message()
    for message in plain, streamed:
        thinking, text, tool = message.content
        assert (thinking.thinking, text.text, tool.input) == (filler(30), BUSY.text, BUSY.tool_calls[0].arguments)
        assert message.usage.output_tokens == provider.calls[0].usage.output
    assert claude.messages.count_tokens(**ask).input_tokens == plain.usage.input_tokens


def test_gemini_generates_streams_and_counts(provider, gemini):
    provider.reply = BUSY
    ask = {"model": "gemini-2.5-flash", "contents": "Hello there!"}
    plain = gemini.models.generate_content(**ask)
    chunks = list(gemini.models.generate_content_stream(**ask))
    assert plain.function_calls[0].args == chunks[-1].function_calls[0].args == BUSY.tool_calls[0].arguments
    assert "".join(chunk.text for chunk in chunks[:-1]) == BUSY.text
    assert plain.usage_metadata == chunks[-1].usage_metadata
    assert gemini.models.count_tokens(**ask).total_tokens == plain.usage_metadata.prompt_token_count


def test_the_limit_cuts_a_reply_in_every_api(provider, gpt, claude, gemini):
    provider.reply = Reply(tokens=10**9)
    chat = gpt.chat.completions.create(model="gpt-4o", messages=HELLO, max_completion_tokens=50)
    response = gpt.responses.create(model="gpt-4o", input="Hi", max_output_tokens=50)
    message = claude.messages.create(model="claude-sonnet-4-6", messages=HELLO, max_tokens=50)
    content = gemini.models.generate_content(model="gemini-2.5-flash", contents="Hi", config={"max_output_tokens": 50})
    assert chat.choices[0].finish_reason == "length"
    assert response.incomplete_details.reason == "max_output_tokens"
    assert (message.stop_reason, content.candidates[0].finish_reason) == ("max_tokens", "MAX_TOKENS")
    assert [call.usage.output for call in provider.calls] == [50] * 4


def test_a_wrong_key_is_rejected_free(provider, gpt):
    with pytest.raises(openai.AuthenticationError):
        gpt.with_options(api_key="wrong").chat.completions.create(model="gpt-4o", messages=HELLO)
    assert provider.bill == 0


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ({"tear_after": 2}, (httpx2.RemoteProtocolError, openai.APIConnectionError)),
        ({"stall_after": 2}, (httpx2.ReadTimeout, openai.APITimeoutError)),
        ({"error_after": 2}, openai.APIError),
    ],
)
def test_a_broken_stream_is_billed_in_full(provider, gpt, fault, error):
    provider.queue(Reply(tokens=1000, **fault))
    timeout = 1 if "stall_after" in fault else 30
    with pytest.raises(error):
        list(gpt.chat.completions.create(model="gpt-4o", messages=HELLO, stream=True, timeout=timeout))
    assert provider.calls[0].usage.output == 1000


def test_a_client_that_hangs_up_is_billed_in_full(provider, gpt):
    provider.queue(Reply(tokens=1000, chunk_delay_s=1))
    with gpt.chat.completions.create(model="gpt-4o", messages=HELLO, stream=True) as stream:
        next(stream)
    assert provider.calls[0].usage.output == 1000


def test_a_gzipped_stream_reads_as_any_other(provider, claude):
    provider.queue(Reply("Packed tight.", gzip=True))
    with claude.messages.stream(model="claude-sonnet-4-6", messages=HELLO, max_tokens=50) as stream:
        assert stream.get_final_text() == "Packed tight."
        assert stream.response.headers["content-encoding"] == "gzip"


def test_a_call_stays_in_flight_until_the_test_lets_it_go(provider, gpt):
    go = threading.Event()
    provider.queue(Reply("At last.", wait_for=go))
    with ThreadPoolExecutor() as pool:
        call = pool.submit(gpt.chat.completions.create, model="gpt-4o", messages=HELLO)
        with pytest.raises(TimeoutError):
            call.result(timeout=0.2)
        go.set()
        assert call.result().choices[0].message.content == "At last."
