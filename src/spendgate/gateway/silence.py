"""Gives up on an upstream that has fallen silent.

aiohttp's own read time-out sets a new timer for each chunk, which is a sixth of what relaying that chunk costs.
"""

import asyncio
from collections.abc import Awaitable
from weakref import WeakKeyDictionary

from aiohttp import ClientResponse

SILENCE_S = 900.0  # Past the ten minutes that providers allow an unstreamed call.
_LOOKS = 30  # In that time.


class SilenceWatch:
    def __init__(self) -> None:
        self._looks = 0
        self._asking: dict[asyncio.Task[object], int] = {}  # With the look after which each began.
        self._reading: WeakKeyDictionary[ClientResponse, tuple[int, int]] = WeakKeyDictionary()  # Bytes, and since.
        self._timer = asyncio.get_running_loop().call_later(SILENCE_S / _LOOKS, self._look)

    async def over(self, request: Awaitable[ClientResponse]) -> ClientResponse:
        """The reply. Waiting for it, or for more of its body, raises `TimeoutError` after too long a silence."""
        task = asyncio.current_task()
        assert task
        self._asking[task] = self._looks
        try:
            reply = await request
        except asyncio.CancelledError:
            if task not in self._asking and not task.uncancel():
                raise TimeoutError from None
            raise
        finally:
            self._asking.pop(task, None)
        if not reply.closed:
            self._reading[reply] = reply.content.total_bytes, self._looks
        return reply

    def stop(self) -> None:
        self._timer.cancel()

    def _look(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(SILENCE_S / _LOOKS, self._look)
        self._looks += 1
        for task, since in list(self._asking.items()):
            if self._looks - since > _LOOKS:
                del self._asking[task]
                task.cancel()
        for reply, (heard, since) in list(self._reading.items()):
            if reply.content.total_bytes != heard:
                self._reading[reply] = reply.content.total_bytes, self._looks
            elif self._looks - since > _LOOKS and not reply.closed:
                reply.content.set_exception(TimeoutError())
