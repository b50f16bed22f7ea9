"""One JSON line for each request to a provider's API. It has no prompt, reply, key or token."""

import os
import select
import threading
import time
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

from spendgate.budgets.amounts import usd_text
from spendgate.gateway.downstream import Downstream

MAX_UNWRITTEN = 20_000
_WRITE_S = 0.02
_LAST_WRITE_S = 2.0

_encode = msgspec.json.Encoder().encode


def log_line(client: Downstream, at: float, status: int, seconds: float) -> bytes:
    fields: dict[str, object] = {
        "time": datetime.fromtimestamp(at, UTC),
        "status": status,
        "seconds": round(seconds, 3),
    }
    if token := client.budget and client.budget.token:
        fields.update(budget=token.budget, token=token.id, tags=token.tags, provider=client.route.upstream.name)
    if (entry := client.entry) and entry.model_calls:
        nano_usd, tokens, *_ = entry.amount
        fields.update(model=entry.lines[0].model, state=entry.state, usd=usd_text(nano_usd), tokens=tokens)
        fields["tags"] = entry.tags
        for name in ("run", "request_id", "cut", "breach"):
            if value := getattr(entry, name):
                fields[name] = value
    elif client.model:
        fields["model"] = client.model
    if error := client.refusal:  # Not its message, which may quote the request.
        fields.update(refused=error.code, limit=error.details.get("limit"), by=error.details.get("budget"))
    return _encode(fields) + b"\n"


class CallLog:
    """A thread writes the lines. While their reader is stalled, calls go on and the oldest lines are dropped."""

    def __init__(self, descriptor: int) -> None:
        self.dropped = 0
        self._descriptor = descriptor
        self._lines: deque[bytes] = deque(maxlen=MAX_UNWRITTEN)
        self._has_lines = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="spendgate-log", daemon=True)
        self._thread.start()

    def add(self, line: bytes) -> None:
        self.dropped += len(self._lines) == MAX_UNWRITTEN
        self._lines.append(line)
        if not self._has_lines.is_set():
            self._has_lines.set()

    def close(self) -> None:
        self._is_closed = True
        self._has_lines.set()
        self._thread.join(_LAST_WRITE_S)

    def _work(self) -> None:
        while not self._is_closed or self._lines:
            if not self._is_closed:
                self._has_lines.wait()
                time.sleep(_WRITE_S)
                self._has_lines.clear()
            self._write([self._lines.popleft() for _ in range(len(self._lines))])

    def _write(self, lines: list[bytes]) -> None:
        unwritten = b"".join(lines)
        with suppress(OSError):
            while unwritten:
                select.select([], [self._descriptor], [])  # Whoever started us may have made it non-blocking.
                unwritten = unwritten[os.write(self._descriptor, unwritten) :]
        self.dropped += unwritten.count(b"\n")
