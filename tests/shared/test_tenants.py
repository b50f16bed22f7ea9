"""One tenant of `serve` beside another: large requests, stalled uploads and a locked store."""

import gzip
import json
import os
import signal
import socket
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from decimal import Decimal
from pathlib import Path

import pytest

from spendgate.budgets.amounts import Limit
from spendgate.metering import apart
from spendgate.metering.interface import Request
from spendgate.metering.meter import Meter
from spendgate.testing import Reply, ToolCall
from tests.shared.cluster import wait_until
from tests.shared.helpers import CHAT, balance, new_token, set_budget, spent_and_held
from tests.shared.test_serve import samples

MB = 1024 * 1024
TOOLS = [{"type": "function", "function": {"name": "shear"}}]


def tokens(url, *names):
    for name in names:
        set_budget(url, name, "100")
    return [new_token(url, name) for name in names]


def announce(stack, server, token, size):
    """A request whose body has begun, and goes no further."""
    client = stack.enter_context(socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 60))
    head = f"host: gateway\r\nauthorization: Bearer {token}\r\ncontent-length: {size}"
    client.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{{".encode())
    return client


def body_bytes(server):
    return samples(server.get("/metrics"))["spendgate_body_bytes",]


def test_bodies_have_a_total_and_a_stalled_upload_gives_its_part_back(serve, sqlite_url):
    server, (greedy, second, third) = serve(sqlite_url), tokens(sqlite_url, "a", "b", "c")
    with ExitStack() as stack:
        stalled = [announce(stack, server, greedy, 60 * MB) for _ in range(2)]
        wait_until(lambda: body_bytes(server) == 120 * MB)
        for client in [announce(stack, server, greedy, 60 * MB) for _ in range(10)]:
            assert client.recv(4096).startswith(b"HTTP/1.1 503")
        inflating = {"headers": {"content-encoding": "gzip"}, "content": gzip.compress(b" " * 10 * MB, 1)}
        assert "128 MB for one token" in server.request("POST", "/v1/chat/completions", greedy, **inflating).text
        assert server.chat(second).status_code == 200

        stalled += [announce(stack, server, second, 60 * MB) for _ in range(2)]
        wait_until(lambda: body_bytes(server) == 240 * MB)
        assert announce(stack, server, third, 60 * MB).recv(4096).startswith(b"HTTP/1.1 503")
        assert all(client.recv(4096).startswith(b"HTTP/1.1 408") for client in stalled)
    assert body_bytes(server) == 0


def decoder_of(server):
    (pid,) = "".join(path.read_text() for path in Path(f"/proc/{server.process.pid}/task").glob("*/children")).split()
    return int(pid)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="it finds the decoder through /proc")
def test_a_large_request_is_decoded_apart_and_capped_as_any_other(serve, provider, sqlite_url):
    server, (other,) = serve(sqlite_url), tokens(sqlite_url, "other")
    set_budget(sqlite_url, "team", "0.05")
    token, provider.reply = new_token(sqlite_url, "team"), Reply(tokens=16_000)
    claude = CHAT | {"model": "claude-haiku-4-5", "max_tokens": 16_000, "metadata": {"padding": [0] * 600_000}}

    # Only the provider's count makes it fit, and then only with a lower limit.
    assert server.request("POST", "/v1/messages", token, json=claude | {"stream": True}).status_code == 200
    (call,) = provider.calls
    assert call.request.json["metadata"] == claude["metadata"] and call.limit < 16_000
    assert call.request.headers["content-length"] == str(len(call.request.body))
    assert server.request("POST", "/v1/messages", token, json=claude).status_code == 400
    assert spent_and_held(sqlite_url, "team") == (provider.bill, 0) and provider.bill <= Decimal("0.05")
    assert "must be JSON" in server.request("POST", "/v1/messages", token, content=b"[," * MB).text

    # While the decoder stands still, so does a large request, and nothing else.
    provider.reply, decoder = Reply(tokens=10), decoder_of(server)
    os.kill(decoder, signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        try:
            large = pool.submit(server.request, "POST", "/v1/messages", other, json=claude)
            wait_until(lambda: body_bytes(server))
            assert server.chat(other, stream=True).text.endswith("[DONE]\n\n") and not large.done()
        finally:
            os.kill(decoder, signal.SIGKILL)
        assert large.result().status_code in (200, 503)  # By whether the decoder had been given it.
    assert server.request("POST", "/v1/messages", other, json=claude).status_code == 200


TEXT = "Count some sheep. " * 100_000
MESSAGES = {"messages": [{"role": "user", "content": TEXT}]}
CLAUDE = MESSAGES | {"max_tokens": 100, "system": TEXT, "tools": [{"name": "a", "description": TEXT}]}
GEMINI = {"contents": [{"parts": [{"text": TEXT}]}], "systemInstruction": {"parts": [{"text": TEXT}]}}
CONVERSE = {"messages": [{"role": "user", "content": [{"text": TEXT}]}], "system": [{"text": TEXT}]}


@pytest.mark.parametrize(
    ("api", "path", "fields"),
    [
        ("openai", "/chat/completions", MESSAGES | {"model": "gpt-4o", "tools": [TOOLS[0] | {"x": TEXT}]}),
        ("openai", "/responses", {"model": "gpt-4o", "input": TEXT, "instructions": TEXT}),
        ("openai", "/embeddings", {"model": "text-embedding-3-small", "input": [TEXT]}),
        ("anthropic", "/v1/messages", CLAUDE | {"model": "claude-haiku-4-5"}),
        ("gemini", "/v1beta/models/gemini-2.5-flash:generateContent", GEMINI),
        ("gemini", "/v1beta/models/gemini-embedding-001:batchEmbedContents", {"requests": [{"content": TEXT}]}),
        ("bedrock", "/model/anthropic.claude-haiku-4-5-20251001-v1:0/converse", CONVERSE),
        ("bedrock", "/model/anthropic.claude-haiku-4-5-20251001-v1:0/invoke", CLAUDE),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_call_without_its_body_has_the_same_worst_case(api, path, fields):
    meter, request = Meter(), Request(api, "http://127.0.0.1:1", "POST", path, "", {}, json.dumps(fields).encode())
    whole = meter.open(request)
    whole.body(50)
    light = apart.restored(data := apart.without_body(whole), meter)
    assert (light.demand, light.worst_case(50), len(data) < 20_000) == (whole.demand, whole.worst_case(50), True)


def test_a_stream_flows_while_the_store_is_locked(serve, provider, sqlite_url):
    """Under a limit on tool calls, whose count needs the store. Only the stream that has one to count waits for it."""
    server, names = serve(sqlite_url), ("talker", "worker")
    for name in names:
        set_budget(sqlite_url, name, tools=5)
    talker, worker = (new_token(sqlite_url, name) for name in names)
    locked = threading.Event()
    provider.queue(Reply(tool_calls=[ToolCall("shear")], wait_for=locked))
    provider.queue(Reply(tokens=40, chunk_delay_s=0.02, wait_for=locked))
    with ThreadPoolExecutor() as pool, closing(sqlite3.connect(sqlite_url, timeout=30)) as database:
        working = pool.submit(server.chat, worker, stream=True, tools=TOOLS)
        wait_until(lambda: provider.calls)
        talking = pool.submit(server.chat, talker, stream=True, tools=TOOLS)
        wait_until(lambda: len(provider.calls) == 2)
        database.execute("BEGIN IMMEDIATE")
        locked.set()
        try:
            assert talking.result(12).text.endswith("[DONE]\n\n") and not working.done()
        finally:
            database.rollback()
        assert "shear" in working.result().text
    wait_until(lambda: balance(sqlite_url, "worker").spent[Limit.TOOL_CALLS] == 1)


def test_no_answer_says_where_a_broken_store_is(serve, provider, sqlite_url):
    set_budget(sqlite_url, "team", "5", tools=5)
    server, token = serve(sqlite_url), new_token(sqlite_url, "team")
    provider.reply = Reply(tool_calls=[ToolCall("ls", {})], wait_for=(broken := threading.Event()))
    with ThreadPoolExecutor() as pool, closing(sqlite3.connect(sqlite_url, isolation_level=None)) as database:
        in_flight = [pool.submit(server.chat, token, stream=stream, tools=TOOLS) for stream in (False, True)]
        wait_until(lambda: len(provider.requests) == 2)
        database.execute("ALTER TABLE tokens RENAME TO lost")
        broken.set()
        answers = [each.result() for each in in_flight]
    answers += [server.chat(token), server.get("/v1/spendgate/budgets", token)]
    assert all("cannot use its store" in each.text and sqlite_url not in each.text for each in answers)


def test_a_token_that_was_just_revoked_is_not_told_what_is_left(serve, sqlite_url):
    set_budget(sqlite_url, "team", "5")
    server, token = serve(sqlite_url), new_token(sqlite_url, "team")
    assert "x-spendgate-left-usd" in server.chat(token).headers
    with closing(sqlite3.connect(sqlite_url, isolation_level=None)) as database:
        database.execute("UPDATE tokens SET revoked = 1")
    for answer in (server.chat(token), server.get("/v1/models", token)):
        assert (answer.status_code, answer.headers.get("x-spendgate-left-usd")) == (401, None)
