"""Our own answers, as the official SDKs read them."""

import json
import re

import anthropic
import httpx2
import openai
import pytest
from google import genai

from spendgate.errors import BadRequest, BudgetExceeded, DeadlineExceeded, StoreError
from spendgate.metering.interface import Reply
from spendgate.metering.refusals import failure, keepalive, refusal, stream_error
from tests.metering.driver import BASE, DIALECTS, EVENTS, request, user

MESSAGE = "budget exhausted at step 429: the cap of $500.00 has $0.0524 left"


def ask(dialect, reply, stream):
    """The error that the SDK raises for this reply, and its number of attempts."""
    attempts = []

    def answer(sent):
        attempts.append(sent)
        return httpx2.Response(reply.status, headers=reply.headers, content=reply.body)

    http = httpx2.Client(transport=httpx2.MockTransport(answer))
    options = {"api_key": "made-up", "base_url": BASE, "http_client": http}
    with pytest.raises((openai.APIError, anthropic.APIError, genai.errors.APIError)) as caught:
        if dialect == "gemini":
            client = genai.Client(api_key="made-up", http_options={"base_url": BASE, "httpx_client": http})
            generate = client.models.generate_content_stream if stream else client.models.generate_content
            list(generate(model="m", contents="hi"))
        elif dialect == "messages":
            list(anthropic.Anthropic(**options).messages.create(model="m", max_tokens=5, messages=[], stream=stream))
        elif dialect == "chat":
            list(openai.OpenAI(**options).chat.completions.create(model="m", messages=[user("hi")], stream=stream))
        else:
            list(openai.OpenAI(**options).responses.create(model="m", input="hi", stream=stream))
    return caught.value, len(attempts)


@pytest.mark.parametrize("kind", [BudgetExceeded, DeadlineExceeded])
@pytest.mark.parametrize(("dialect", "status"), [("chat", 403), ("responses", 400), ("messages", 400), ("gemini", 400)])
def test_a_refusal_is_shown_and_not_retried(dialect, status, kind):
    asked = request(dialect)
    reply = refusal(asked.api, asked.path, kind(MESSAGE))
    error, attempts = ask(dialect, reply, stream=False)
    assert (reply.status, reply.headers["x-should-retry"], attempts) == (status, "false", 1)
    assert MESSAGE in str(error)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_stream_that_waited_and_was_refused_raises_the_message(dialect):
    asked = request(dialect)
    body = keepalive(asked.api) * 2 + stream_error(asked.api, asked.path, MESSAGE)
    assert MESSAGE in str(ask(dialect, Reply(200, EVENTS, body), stream=True)[0])


def test_each_agent_gets_the_answer_that_stops_it():
    def answer(user_agent, streamed=True):
        reply = refusal("anthropic", "/v1/messages", BudgetExceeded(MESSAGE), user_agent, streamed=streamed)
        return reply.status, json.loads(reply.body)["error"]

    assert answer("claude-cli/2.1", streamed=False) == (400, {"type": "billing_error", "message": MESSAGE})
    assert (answer("litellm/1.81")[0], answer("litellm/1.115", streamed=False)[0]) == (400, 403)
    shown = answer("opencode/1.19")[1]["message"]
    assert not re.search("429|500|524", shown) and shown.replace("\N{WORD JOINER}", "") == MESSAGE


def test_other_faults_keep_their_own_status():
    assert refusal("openai", "/responses", BadRequest("too big", {"status": 413})).status == 413
    assert refusal("openai", "/responses", StoreError("the disk is full")).status == 503
    assert "x-should-retry" not in failure("anthropic", 502, "the upstream is down").headers
    assert json.loads(failure("gemini", 401, "no token").body)["error"]["status"] == "UNAUTHENTICATED"
