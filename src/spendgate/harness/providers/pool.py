"""HTTP clients that each serve one call at a time, because a shared one's work grows as the square of its calls."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager

import httpx2

MAX_IDLE = 100


class ClientPool:
    def __init__(self, new_client: Callable[[], httpx2.AsyncClient]) -> None:
        self._new_client = new_client
        self._idle: dict[asyncio.AbstractEventLoop, list[httpx2.AsyncClient]] = {}  # A connection belongs to one loop.
        self._closers: dict[asyncio.AbstractEventLoop, AsyncGenerator[None, None]] = {}

    @asynccontextmanager
    async def borrow(self) -> AsyncIterator[httpx2.AsyncClient]:
        loop = asyncio.get_running_loop()
        if loop not in self._idle:
            self._idle[loop], self._closers[loop] = [], self._close_with(loop)
            await anext(self._closers[loop])
        idle = self._idle[loop]
        client = idle.pop() if idle else self._new_client()
        try:
            yield client
        finally:
            if len(idle) < MAX_IDLE:
                idle.append(client)
            else:
                await client.aclose()

    async def _close_with(self, loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None, None]:
        """A loop closes its async generators as it shuts down, which is the only notice that it gives."""
        try:
            yield
        finally:
            del self._closers[loop]
            for client in self._idle.pop(loop):
                await client.aclose()
