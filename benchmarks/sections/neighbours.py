"""What one token's large requests and replies do to another's stream, and to the memory of `spendgate serve`."""

import gzip
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2

from benchmarks import gateways, stores
from benchmarks.lab import Lab, peak_memory_mb
from benchmarks.load import Endpoint
from benchmarks.tables import TARGET_HEADINGS, figure, table, target

MB = 1024 * 1024
_HEAD = b'{"model":"gpt-4o","max_tokens":5,"messages":['
_REPLY_HEAD = b'{"usage":{"prompt_tokens":9,"completion_tokens":5},"choices":[{"message":{"content":"'
_STREAM = {
    "model": "claude-haiku-4-5",
    "max_tokens": 60_000,
    "stream": True,
    "messages": [{"role": "user", "content": "Hi"}],
}


def _text(text: bytes) -> bytes:
    return _HEAD + b'{"role":"user","content":"' + text + b'"}]}'


_BODIES: dict[str, Callable[[int], bytes]] = {
    "Nothing": lambda size: b"",
    "One text": lambda size: _text(b"a" * size),
    "Escapes and half an emoji, as gzip": lambda size: gzip.compress(_text(b"\\n" * (size // 2) + b"\\ud83d"), 1),
    "A message for every 60 bytes": lambda size: (
        _HEAD + (b'{"role":"user","content":"%b"},' % (b"a" * 31)) * (size // 60) + b"{}]}"
    ),
    "A reply": lambda size: _text(b"%d" % size),
    "Twelve texts at once": lambda size: _text(b"a" * size),
}


class _Sink(BaseHTTPRequestHandler):
    """Declines a large request and answers a small one at length, so that the provider that streams need not."""

    def do_POST(self) -> None:
        for start in range(0, size := int(self.headers["content-length"]), MB):
            body = self.rfile.read(min(MB, size - start))
        if size > 1000:
            return self.send_error(404)
        parts = [_REPLY_HEAD, *[b"a" * MB] * (int(json.loads(body)["messages"][0]["content"]) // MB), b'"}}]}']
        self.send_response(200)
        self.send_header("content-length", str(sum(map(len, parts))))
        self.end_headers()
        return self.wfile.writelines(parts)

    def log_message(self, *_: object) -> None:
        pass


def neighbours(lab: Lab) -> list[str]:
    sink = lab.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Sink))
    threading.Thread(target=sink.serve_forever, daemon=True).start()
    lab.callback(sink.shutdown)
    upstream = gateways.provider(lab, tokens=60_000, chunk_delay_s=0.005)
    upstream = {**upstream, "OPENAI_BASE_URL": f"http://127.0.0.1:{sink.server_port}/v1"}
    gateway, size = gateways.serve(lab, upstream, stores.sqlite(lab)), lab.size(60, 3) * MB
    rows, worst = [], 0.0
    for name, make in _BODIES.items():
        gap_ms, statuses = _beside_a_stream(gateway, make(size), 12 if name.startswith("Twelve") else 1)
        worst = max(worst, gap_ms)
        rows.append([name, statuses, figure(gap_ms, " ms"), figure(peak_memory_mb(gateway.pid), " MB")])
    headings = [f"{size // MB} MB of", "Forwarded", "Longest gap in the stream", "Peak memory so far"]
    return [table(headings, rows), table(TARGET_HEADINGS, [target("Longest gap", worst, "at most", 100, " ms")])]


def _beside_a_stream(gateway: Endpoint, body: bytes, copies: int) -> tuple[float, str]:
    headers = {"authorization": f"Bearer {gateway.key}"}

    def post() -> bool:
        if not body:
            time.sleep(2)
            return False
        encoding = {"content-encoding": "gzip"} if body.startswith(b"\x1f") else {}
        chunks = (body[start : start + MB] for start in range(0, len(body), MB))
        sent = headers | encoding | {"content-length": str(len(body))}
        url = f"{gateway.base_url}/chat/completions"
        with httpx2.stream("POST", url, content=chunks, headers=sent, timeout=120, verify=False) as reply:
            return sum(map(len, reply.iter_raw())) > MB or reply.status_code == 404

    with (
        httpx2.stream("POST", f"{gateway.base_url}/messages", content=json.dumps(_STREAM), headers=headers) as stream,
        ThreadPoolExecutor(copies) as pool,
    ):
        events = stream.iter_raw()
        next(events)
        posts, last, gap_s = [pool.submit(post) for _ in range(copies)], time.monotonic(), 0.0
        while not all(each.done() for each in posts):
            next(events)
            gap_s, last = max(gap_s, time.monotonic() - last), time.monotonic()
    return gap_s * 1000, f"{sum(each.result() for each in posts)} of {copies}" if body else ""
