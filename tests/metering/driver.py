"""Drives calls through the meter and the admission rule to the fake provider, without sockets."""

import json
from dataclasses import dataclass
from decimal import Decimal

from spendgate import testing
from spendgate.budgets.admission import Balance, Granted, decide, is_cramped
from spendgate.budgets.amounts import Amount, Caps
from spendgate.errors import SpendgateError
from spendgate.metering.interface import Request
from spendgate.metering.meter import Meter
from spendgate.metering.quirks import UNLISTED

BASE = "http://127.0.0.1:9"
ROUTES = {
    "chat": ("openai", "/chat/completions"),
    "responses": ("openai", "/responses"),
    "compact": ("openai", "/responses/compact"),
    "completions": ("openai", "/completions"),
    "interactions": ("gemini", "/v1beta/interactions"),
    "embeddings": ("openai", "/embeddings"),
    "messages": ("anthropic", "/v1/messages"),
}
DIALECTS = ("chat", "responses", "messages", "gemini")
MODELS = {
    "chat": "gpt-4o",
    "responses": "gpt-5.6-terra",
    "compact": "gpt-5.6-terra",
    "completions": "gpt-3.5-turbo-instruct",
    "interactions": "gemini-3.8-flash",
    "embeddings": "text-embedding-3-small",
    "messages": "claude-sonnet-4-5",
    "gemini": "gemini-3.8-flash",
}
JSON = {"content-type": "application/json"}
EVENTS = {"content-type": "text/event-stream"}


def nano(usd):
    return int(Decimal(usd) * 10**9)


def cost(lines):
    return sum(line.nano_usd for line in lines)


def user(content):
    return {"role": "user", "content": content}


def request(
    dialect, text="Name three rivers.", *, base_url=None, headers=None, raw=None, query=None, quirks=UNLISTED, **fields
):
    """A small valid request in that dialect, with `fields` laid over it."""
    model = fields.pop("model", MODELS[dialect])
    if dialect == "gemini":
        stream = fields.pop("stream", False)
        api, path = "gemini", f"/v1beta/models/{model}:{'streamGenerateContent' if stream else 'generateContent'}"
        query = "alt=sse" if stream and query is None else query
        body = {"contents": [{"role": "user", "parts": [{"text": text}]}]}
    else:
        api, path = ROUTES[dialect]
        turns = (
            {"messages": [user(text)]}
            if dialect in ("chat", "messages")
            else {"prompt" if dialect == "completions" else "input": text}
        )
        body = {"model": model, **turns, **({"max_tokens": 4000} if dialect == "messages" else {})}
    base_url = base_url or (f"{BASE}/v1" if api == "openai" else BASE)
    content = json.dumps(body | fields).encode() if raw is None else raw
    return Request(api, base_url, "POST", path, query or "", headers or {}, content, quirks)


def opened(dialect, *args, meter=None, **fields):
    return (meter or Meter()).open(request(dialect, *args, **fields))


def sent(call, limit):
    return json.loads(call.body(limit))


def sse(*events):
    return b"".join(b"data: %b\n\n" % (e if isinstance(e, bytes) else json.dumps(e).encode()) for e in events)


def read(call, *chunks, status=200, headers=JSON, limit=None, use_tools=lambda count: None):
    """Feeds a reply through. Returns the finished reader and what the client got."""
    reader = call.reader(status, headers, limit)

    def released():
        ready = b""
        while reader.pending_tool_calls:
            try:
                use_tools(reader.pending_tool_calls)
                ready += reader.release(None)
            except SpendgateError as refusal:
                ready += reader.release(refusal)
        return ready

    got = b""
    for chunk in chunks:
        got += reader.feed(chunk if isinstance(chunk, bytes) else json.dumps(chunk).encode()) + released()
        if reader.overrun:
            break
    return reader, got + reader.finish() + released()


def charged(call, reply, **options):
    """The lines that an unstreamed reply is charged."""
    outcome = read(call, reply, **options)[0].outcome
    assert outcome.state == "settled"
    return outcome.lines


@dataclass
class Turn:
    call: object
    limit: int
    reader: object
    got: bytes


class Capped:
    """One budget in front of one fake provider."""

    def __init__(self, usd, reply=None, *, meter=None, **fake):
        self.cap = nano(usd)
        self.spent = 0
        self.meter = meter or Meter()
        self.fake = testing.FakeCore(reply, **fake)

    @property
    def bill(self):
        return nano(self.fake.bill)

    def upstream(self, asked, path, body):
        headers = {**asked.headers, "x-api-key": self.fake.keys[asked.api]}
        prefix = "/v1" if asked.api == "openai" else ""
        return self.fake.handle(testing.Request("POST", prefix + path, headers, body, asked.query))

    def admit(self, asked):
        call = self.meter.open(asked)

        def verdict():
            return decide([Balance("run", Caps(self.cap), Amount(self.spent))], call.demand)

        def cramped():
            return is_cramped(verdict(), call.demand)

        if cramped():
            call.recall()
        if cramped() and (count := call.count_request()):
            answer = self.upstream(asked, *count)
            call.counted(answer.status, answer.body)
        while cramped() and call.economise():
            pass
        return call, verdict()

    def send(self, asked):
        """None if it is refused. Every call that is sent is checked against the provider's bill."""
        call, verdict = self.admit(asked)
        if not isinstance(verdict, Granted):
            return None
        held, before = call.demand.at(verdict.limit), self.bill
        worst = call.worst_case(verdict.limit)
        assert cost(worst) <= held.nano_usd and sum(line.tokens for line in worst) <= held.tokens
        answer = self.upstream(asked, asked.path, call.body(verdict.limit))
        while answer.status != 200 and call.amend(answer.status, answer.body):
            answer = self.upstream(asked, asked.path, call.body(verdict.limit))
        assert answer.status == answer.reply.status, answer.body
        reader, got = read(call, *answer.chunks, status=answer.status, headers=answer.headers, limit=verdict.limit)
        self.spent += cost(worst if reader.outcome.state == "assumed" else reader.outcome.lines)
        if not answer.reply.ignore_limit:
            assert self.bill - before <= cost(worst)
            assert sum(line.tokens for line in reader.outcome.lines) <= held.tokens
            assert self.bill <= self.spent <= self.cap
        return Turn(call, verdict.limit, reader, got)
