import gzip
import json
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer

import anthropic
import httpx2
import openai
import pytest
from google import genai

from spendgate.testing import Reply, ToolCall
from tests.gateway.live_run import CHAT, HELLO, MESSAGE, eventually

TOOLS = [{"type": "function", "function": {"name": "ls", "parameters": {"type": "object"}}}]


async def test_the_official_sdks_run_unmodified_and_the_ledger_equals_the_bill(start, provider, spendgate):
    provider.reply = Reply(text="Good morning")
    run = start("--max-usd", "2")
    chat, claude = run.openai(), run.anthropic()
    achat, aclaude = run.openai(openai.AsyncOpenAI), run.anthropic(anthropic.AsyncAnthropic)
    gemini = genai.Client(
        api_key=run.env["GEMINI_API_KEY"], http_options={"base_url": run.env["GOOGLE_GEMINI_BASE_URL"]}
    )
    model = "gemini-3.8-flash"

    first = chat.responses.create(model="gpt-4o", input="Hello")
    texts = [
        first.output_text,
        (await achat.responses.create(model="gpt-4o", input="More", previous_response_id=first.id)).output_text,
        list(chat.responses.create(model="gpt-4o", input="Hello", stream=True))[-1].response.output_text,
        chat.chat.completions.create(**CHAT).choices[0].message.content,
        (await achat.chat.completions.create(**CHAT)).choices[0].message.content,
        # The usage chunk that we ask for has no choices, so this would fail if it got through.
        "".join(c.choices[0].delta.content or "" for c in chat.chat.completions.create(**CHAT, stream=True)),
        "".join(
            [c.choices[0].delta.content or "" async for c in await achat.chat.completions.create(**CHAT, stream=True)]
        ),
        claude.messages.create(**MESSAGE).content[0].text,
        (await aclaude.messages.create(**MESSAGE)).content[0].text,
        gemini.models.generate_content(model=model, contents="Hello").text,
        "".join(chunk.text or "" for chunk in gemini.models.generate_content_stream(model=model, contents="Hello")),
    ]
    with claude.messages.stream(**MESSAGE) as stream:
        texts.append(stream.get_final_text())
    async with aclaude.messages.stream(**MESSAGE) as stream:
        texts.append(await stream.get_final_text())
    assert set(texts) == {"Good morning"}
    assert chat.embeddings.create(model="text-embedding-3-small", input="Hello").data
    assert claude.messages.count_tokens(model="claude-sonnet-4-5", messages=HELLO).input_tokens
    assert list(chat.models.list())

    assert run.finish() == 0
    assert run.spent == provider.bill > 0
    assert "14 sent" in run.stderr
    assert spendgate("check", "run.md").returncode == 0
    assert not any(run.env["OPENAI_API_KEY"] in str(request.headers) for request in provider.requests)


def test_no_prompt_reply_or_key_is_written_anywhere(start, provider, home):
    provider.reply = Reply(text="reply-marker")
    run = start("--max-usd", "2")
    run.openai().chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "prompt-marker"}])
    written = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    run.finish()
    written += run.ledger.read_bytes() + run.stderr.encode()
    for secret in ("reply-marker", "prompt-marker", *provider.keys.values()):
        assert secret.encode() not in written
    left = b"".join(path.read_bytes() for path in [run.ledger, *home.rglob("*")] if path.is_file())
    assert run.env["OPENAI_API_KEY"].encode() not in left


def test_a_stream_is_relayed_as_it_arrives(start, provider):
    provider.reply = Reply(tokens=200, stall_after=2)
    with start("--max-usd", "2").openai(timeout=20).chat.completions.create(**CHAT, stream=True) as stream:
        assert next(chunk for chunk in stream if chunk.choices[0].delta.content)


def test_unknown_fields_and_headers_pass_both_ways(start, provider):
    provider.reply = Reply(extra={"novel": [1]}, headers={"x-novel": "back"}, gzip=True)
    reply = start("--max-usd", "2").post(json={**CHAT, "novel": {"a": 1}}, headers={"x-novel": "out"})
    assert (reply.json()["novel"], reply.headers["x-novel"]) == ([1], "back")
    assert (provider.requests[-1].json["novel"], provider.requests[-1].headers["x-novel"]) == ({"a": 1}, "out")


@pytest.mark.parametrize("stream", [False, True])
def test_an_upstream_that_quotes_the_key_does_not_hand_it_to_the_child(start, provider, stream):
    key = provider.keys["openai"]
    provider.reply = Reply(extra={"error": {"message": f"{key} is over its quota"}}, headers={"x-key": key})
    reply = start("--max-usd", "2").post(json={**CHAT, "stream": stream})
    assert "over its quota" in reply.text
    assert key not in reply.text + str(reply.headers)


def test_a_large_reply_arrives_whole_and_is_charged(start, provider):
    provider.reply = Reply(extra={"padding": (padding := "0123456789" * 500_000)})
    run = start("--max-usd", "1")
    reply = run.post(json=CHAT)
    assert reply.json()["padding"] == padding
    assert int(reply.headers["content-length"]) == len(reply.content)
    assert Decimal(reply.headers["x-spendgate-left-usd"]) == 1 - provider.bill


def test_a_long_header_does_not_lose_a_billed_reply(start, provider):
    provider.reply = Reply(headers={"x-long": "a" * 20_000})
    assert len(start("--max-usd", "2").post(json=CHAT).headers["x-long"]) == 20_000


def test_what_cannot_be_metered_never_reaches_the_provider(start, provider):
    run = start("--max-usd", "2")
    without_token = run.env["OPENAI_BASE_URL"].partition("/t/")[0] + "/v1/chat/completions"
    big = json.dumps({**CHAT, "padding": "a" * (65 << 20)}).encode()
    for status, reply in [
        (401, httpx2.post(without_token, json=CHAT, headers={"authorization": "Bearer wrong"})),
        (401, httpx2.post(without_token, json=CHAT, headers={"authorization": f"Bearer {provider.keys['openai']}"})),
        (400, run.post(content=b'{"model": ')),
        (400, run.post(content=b"not gzip", headers={"content-encoding": "gzip"})),
        (413, run.post(content=big)),
        (413, run.post(json={**CHAT, "padding": [0] * 4_000_001})),
        (413, run.post(content=gzip.compress(big, 1), headers={"content-encoding": "gzip"})),
        (426, run.post("/responses", headers={"upgrade": "websocket", "connection": "upgrade"})),
        (403, run.post(json={**CHAT, "model": "private-model"})),
    ]:
        assert (reply.status_code, bool(reply.json()["error"]["message"])) == (status, True)
    assert "--price" in reply.text
    assert run.post("/images/generations", json={"prompt": "a cat"}).headers["x-should-retry"] == "false"
    assert provider.requests == []
    assert run.post(content=gzip.compress(json.dumps(CHAT).encode()), headers={"content-encoding": "gzip"}).is_success
    assert run.finish() == 3


def test_an_upstream_that_is_down_gives_502_and_costs_nothing(start):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        run = start("--max-usd", "2", env={"OPENAI_BASE_URL": f"http://127.0.0.1:{unused.getsockname()[1]}/v1"})
        assert run.post(json=CHAT).status_code == 502
    assert (run.finish(), run.spent) == (0, 0)


def test_a_redirect_is_neither_followed_nor_passed_on(start, provider):
    provider.queue(Reply(redirect=f"{provider.url}/v1/chat/completions"))
    reply = start("--max-usd", "2").post(json=CHAT, follow_redirects=True)
    assert (reply.status_code, len(provider.requests)) == (502, 1)


def test_a_rejection_is_free_and_a_tear_is_charged_its_hold(start, provider):
    provider.queue(Reply(status=429), Reply(tokens=900, tear_after=3))
    run = start("--max-usd", "2")
    assert run.post(json=CHAT).status_code == 429
    with pytest.raises(httpx2.RemoteProtocolError):
        run.post(json={**CHAT, "stream": True, "max_tokens": 1000})
    run.finish()
    assert provider.bill < Decimal("0.01") < run.spent < Decimal("0.011")


def test_when_the_client_hangs_up_the_usage_is_still_read(start, provider):
    provider.reply = Reply(tokens=400, chunk_delay_s=0.01)
    run = start("--max-usd", "2")
    with run.openai().chat.completions.create(**CHAT, stream=True) as stream:
        next(iter(stream))
    run.finish()
    assert run.spent == provider.bill


def test_a_client_that_leaves_while_waiting_is_never_billed(start, provider):
    release = threading.Event()
    provider.queue(Reply(wait_for=release))
    run = start("--max-usd", "0.10")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(run.post, json=CHAT)
        eventually(lambda: provider.requests)
        with pytest.raises(httpx2.ReadTimeout):
            run.post(json=CHAT, timeout=0.3)
        patient = pool.submit(run.post, json=CHAT)
        release.set()
        assert first.result().is_success and patient.result().is_success
    assert run.finish() == 0
    assert (len(provider.calls), run.spent) == (2, provider.bill)


def test_every_retry_of_a_timed_out_call_has_its_own_hold(start, provider):
    provider.reply = Reply(tokens=2000, status=504, billed=True, headers={"retry-after-ms": "1"})
    run = start("--max-usd", "0.07")
    with pytest.raises(openai.PermissionDeniedError, match="budget exhausted at step 4"):
        run.openai(max_retries=20).chat.completions.create(**CHAT, max_tokens=2000)
    assert run.finish() == 3
    assert provider.bill <= run.spent <= Decimal("0.07")


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call_past_the_limit_never_reaches_the_agent(start, provider, stream):
    provider.queue(Reply(tool_calls=[ToolCall("allowed_tool")]), Reply(tool_calls=[ToolCall("one_too_many")]))
    run = start("--max-tool-calls", "1")
    first, second, third = (run.post(json={**CHAT, "tools": TOOLS, "stream": stream}) for _ in range(3))
    assert "allowed_tool" in first.text
    assert "one_too_many" not in second.text and "max_tool_calls" in second.text
    assert (third.status_code, len(provider.calls)) == (403, 2)
    assert run.post(json=CHAT).is_success
    assert (run.finish(), run.spent) == (3, provider.bill)


@pytest.mark.parametrize(("flag", "cap", "calls"), [("--max-model-calls", "2", 2), ("--max-tokens", "3300", 3)])
def test_calls_and_tokens_are_capped(start, provider, flag, cap, calls):
    provider.reply = Reply(tokens=1000)
    run = start(flag, cap)
    while (reply := run.post(json={**CHAT, "max_tokens": 1000})).is_success:
        pass
    assert f"budget exhausted at step {calls + 1}" in reply.text and flag[2:].replace("-", "_") in reply.text
    assert (run.finish(), len(provider.calls)) == (3, calls)


def test_a_reply_cut_by_our_limit_exits_3_though_the_agent_saw_no_error(start, provider):
    provider.reply = Reply(tokens=16_000)
    run = start("--max-usd", "0.05")
    assert run.openai().chat.completions.create(**CHAT).choices[0].finish_reason == "length"
    assert run.finish() == 3
    assert "1 cut short" in run.stderr and run.stderr.count("80% of max_usd") == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_provider_that_ignores_the_limit_is_a_breach_that_stops_the_run(start, provider, spendgate, stream):
    provider.reply = Reply(tokens=9000, ignore_limit=True)
    run = start("--max-usd", "2")
    run.post(json={**CHAT, "max_tokens": 100, "stream": stream})
    assert run.post(json=CHAT).status_code == 403
    assert (run.finish(), len(provider.calls)) == (3, 1)
    assert spendgate("check", "run.md").returncode == 1


def test_without_a_key_the_agents_own_login_is_forwarded_and_metered(start, provider):
    run = start("--max-usd", "2", env={"ANTHROPIC_API_KEY": ""})
    anthropic.Anthropic(base_url=run.env["ANTHROPIC_BASE_URL"], api_key=provider.keys["anthropic"]).messages.create(
        **MESSAGE
    )
    assert (run.finish(), run.spent) == (0, provider.bill)
    assert "the agent held the anthropic credential" in run.stderr


@pytest.mark.parametrize("trusted", [True, False])
def test_an_https_upstream_is_called_only_if_its_certificate_is_trusted(start, tmp_path, trusted):
    pem = tmp_path / "server.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, "-keyout", pem, "-out", pem]
    subprocess.run(make, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)

    class HangsUp(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))

    with HTTPServer(("127.0.0.1", 0), HangsUp) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.handle_request, daemon=True).start()
        env = {"OPENAI_BASE_URL": f"https://127.0.0.1:{server.server_port}/v1"}
        run = start("--max-usd", "2", env=env | ({"SSL_CERT_FILE": str(pem)} if trusted else {}))
        assert run.post(json=CHAT).status_code == 502
    run.finish()
    assert (run.spent > 0) == trusted, "a call that arrived may have been billed, and one that did not is free"
