"""Limits on the request bodies that the service has in memory, and on how long it waits for one."""

import asyncio
import time

from aiohttp import web

from spendgate.errors import BadRequest, SpendgateError
from spendgate.metering.failures import COST_NOTHING
from spendgate.metering.interface import MAX_BODY_BYTES

DEFAULT_TOTAL_MB = 256
LEAST_TOTAL_MB = 2 * MAX_BODY_BYTES >> 20
SILENCE_S = 10.0
LONGEST_UPLOAD_S = 300.0


class BodyRoom:
    """One token may use half of it, so that it cannot shut the others out."""

    def __init__(self, total_mb: int) -> None:
        self.total_bytes = total_mb << 20
        self.used_bytes = 0
        self._by_token: dict[str, int] = {}

    def take(self, token: str, size: int) -> None:
        own_bytes = self._by_token.get(token, 0) + size
        is_own = own_bytes > self.total_bytes // 2
        if is_own or self.used_bytes + size > self.total_bytes:
            whose = f"{self.total_bytes >> 21} MB for one token" if is_own else f"{self.total_bytes >> 20} MB"
            raise SpendgateError(f"the requests under way would pass this gateway's {whose}; try again shortly")
        self._by_token[token] = own_bytes
        self.used_bytes += size

    def give_back(self, token: str, size: int) -> None:
        self.used_bytes -= size
        if own_bytes := self._by_token.pop(token, 0) - size:
            self._by_token[token] = own_bytes


class Upload:
    """One request's body. It takes its stated length at once, and more as more comes, until it is closed."""

    def __init__(self, room: BodyRoom, token: str, request: web.BaseRequest) -> None:
        self._room, self._token, self._content = room, token, request.content
        self._read = self._taken = 0
        self._give_up = time.monotonic() + LONGEST_UPLOAD_S
        if (stated := request.content_length or 0) <= MAX_BODY_BYTES:  # A longer one is refused unread.
            self._grow_to(stated)

    async def next_chunk(self) -> bytes:
        if self._content.is_eof():
            chunk = self._content.read_nowait()
        else:
            try:
                async with asyncio.timeout(min(SILENCE_S, self._give_up - time.monotonic())):
                    await asyncio.sleep(0)  # Or a compressed body is inflated whole before anything else runs.
                    chunk = await self._content.readany()
            except TimeoutError:
                limits = f"{SILENCE_S:.0f} s without a byte, or {LONGEST_UPLOAD_S:.0f} s in all"
                raise BadRequest(f"the upload has stalled ({limits}); {COST_NOTHING}", {"status": 408}) from None
        self._read += len(chunk)
        if self._read > self._taken:
            self._grow_to(min(self._read, MAX_BODY_BYTES))
        return chunk

    def close(self) -> None:
        self._room.give_back(self._token, self._taken)

    def _grow_to(self, size: int) -> None:
        self._room.take(self._token, size - self._taken)
        self._taken = size
