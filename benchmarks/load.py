"""A load generator light enough to share two cores with what it measures: prepared bytes out, unparsed bytes in."""

import asyncio
import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from itertools import count, takewhile
from typing import NamedTuple
from urllib.parse import urlsplit

import uvloop

from benchmarks.lab import Unavailable

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_SOURCE = 'def total(rows):\n    return sum(row["cost"] for row in rows)  # Exact, since these are integers.\n'

Body = Callable[[], bytes]


class Endpoint(NamedTuple):
    """Something that speaks Chat Completions."""

    base_url: str
    key: str
    pid: int


def chat_body(kilobytes: int, stream: bool = False) -> Body:
    """A conversation of this size in messages of up to 4 KB. Each request's last message differs."""
    turns = max(1, kilobytes // 4)
    text = _SOURCE * (kilobytes * 10 // turns)
    messages = [{"role": ("assistant", "user")[(turns - n) % 2], "content": f"{n} {text}"} for n in range(turns)]
    request = {"model": "gpt-4o", "max_tokens": 1000, "stream": stream, "messages": messages}
    start, numbers = json.dumps(request).encode().removesuffix(b'"}]}'), count()
    return lambda: b'%b %d"}]}' % (start, next(numbers))


class Connection:
    def __init__(self, endpoint: Endpoint) -> None:
        self._url, self._key = urlsplit(endpoint.base_url), endpoint.key
        self._writer: asyncio.StreamWriter | None = None
        self.answered_at = 0.0

    async def call(self, body: bytes) -> float:
        """Seconds to the reply's last byte. Anything but a whole reply is an error."""
        if self._writer is None or self._reader.at_eof():
            self._reader, self._writer = await asyncio.open_connection(self._url.hostname, self._url.port, limit=2**24)
        request = (
            f"POST {self._url.path}/chat/completions HTTP/1.1\r\nhost: {self._url.netloc}\r\n"
            f"authorization: Bearer {self._key}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body)}\r\n\r\n"
        ).encode() + body
        start = time.perf_counter()
        self._writer.write(request)
        head = await self._reader.readuntil(b"\r\n\r\n")
        self.answered_at = time.perf_counter()
        length = _LENGTH.search(head)
        reply = await (self._reader.readexactly(int(length[1])) if length else self._reader.readuntil(b"\r\n0\r\n\r\n"))
        seconds = time.perf_counter() - start
        if not head.startswith(b"HTTP/1.1 200") or b'"stop"' not in reply:
            raise Unavailable(f"a call failed: {head.splitlines()[0]!r} {reply[-300:]!r}")
        return seconds

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def latencies_ms(endpoints: Mapping[str, Endpoint], body: Body, rounds: int, calls: int) -> dict[str, list[float]]:
    """One call at a time, taking turns of `calls` each. A pause lets one finish its books before the next is timed."""

    async def measure() -> dict[str, list[float]]:
        samples: dict[str, list[float]] = {name: [] for name in endpoints}
        for _ in range(rounds):
            for name, endpoint in endpoints.items():
                with closing(Connection(endpoint)) as connection:
                    await connection.call(body())
                    samples[name] += [1000 * await connection.call(body()) for _ in range(calls)]
                await asyncio.sleep(0.05)
        return samples

    return uvloop.run(measure())


def drive(endpoint: Endpoint, tickets: Iterator[object], clients: int = 32) -> float:
    """Makes one small call for each ticket, and gives the calls a second."""
    body, made = chat_body(1), count()

    async def client() -> None:
        with closing(Connection(endpoint)) as connection:
            for _ in tickets:
                await connection.call(body())
                next(made)

    async def measure() -> float:
        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(clients)))
        return next(made) / (time.perf_counter() - start)

    return uvloop.run(measure())


def for_seconds(seconds: float) -> Iterator[object]:
    end = time.monotonic() + seconds
    return takewhile(lambda _: time.monotonic() < end, count())


def open_streams(endpoint: Endpoint, streams: int) -> tuple[int, int]:
    """Starts them all together. Gives how many were open before the first ended, and how many came through whole."""
    body = chat_body(1, stream=True)

    async def stream() -> tuple[float, float]:
        with closing(Connection(endpoint)) as connection:
            await asyncio.wait_for(connection.call(body()), 120)
            return connection.answered_at, time.perf_counter()

    async def measure() -> tuple[int, int]:
        results = await asyncio.gather(*(stream() for _ in range(streams)), return_exceptions=True)
        whole = [result for result in results if isinstance(result, tuple)]
        first_end = min((ended for _, ended in whole), default=0)
        return sum(opened < first_end for opened, _ in whole), len(whole)

    return uvloop.run(measure())
