"""Starts the fake provider, and spendgate in front of it, as a user would."""

import json
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from benchmarks.lab import SPENDGATE, Lab, free_port
from benchmarks.load import Endpoint

AMPLE_USD = 1_000_000

Upstream = Mapping[str, str]
"""The fake provider's variables."""


def provider(lab: Lab, **reply: Any) -> Upstream:
    """In its own process. By default it answers with 500 tokens, a chunk for each."""
    script = json.dumps({"tokens": 500, "chunk_tokens": 1} | reply)
    process = lab.start([sys.executable, "-m", "spendgate.testing", script], stdout=subprocess.PIPE)
    return dict(pair.split("=") for pair in lab.first_line(process).split()[1:])


def direct(upstream: Upstream) -> Endpoint:
    return Endpoint(upstream["OPENAI_BASE_URL"], upstream["OPENAI_API_KEY"], 0)


def run(lab: Lab, upstream: Upstream) -> Endpoint:
    """`spendgate run` with its default store and ledger. The child hands over its URL and token, and waits."""
    child = ["sh", "-c", 'echo "$OPENAI_BASE_URL $OPENAI_API_KEY"; exec cat']
    process = lab.start([SPENDGATE, "run", f"--max-usd={AMPLE_USD}", "--", *child], upstream, stdout=subprocess.PIPE)
    return Endpoint(*lab.first_line(process).split(), process.pid)


def serve(lab: Lab, upstream: Upstream, store: str) -> Endpoint:
    """`spendgate serve`, with a token for the budget `bench`."""
    env, port = {**upstream, "SPENDGATE_STORE": store}, free_port()
    lab.run([SPENDGATE, "budget", "set", "bench", f"--max-usd={AMPLE_USD}"], env)
    token = lab.run([SPENDGATE, "token", "create", "bench"], env).strip()
    process = lab.start([SPENDGATE, "serve", f"--port={port}"], env)
    lab.await_port(process, port)
    return Endpoint(f"http://127.0.0.1:{port}/v1", token, process.pid)
