"""Joining and sending a large body without holding up every other call meanwhile."""

import asyncio
from collections.abc import AsyncIterator

LARGE_BYTES = 1024 * 1024


async def joined(chunks: list[bytes]) -> bytes:
    """In a thread, as Python lets others run while it joins so many bytes."""
    return await asyncio.to_thread(b"".join, chunks) if sum(map(len, chunks)) > 4 * LARGE_BYTES else b"".join(chunks)


async def in_parts(body: bytes) -> AsyncIterator[memoryview]:
    """For aiohttp, which would copy and encrypt the whole body in one go."""
    for start in range(0, len(body), LARGE_BYTES):
        yield memoryview(body)[start : start + LARGE_BYTES]
        await asyncio.sleep(0)
