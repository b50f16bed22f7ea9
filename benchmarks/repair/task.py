"""What both sides share: the types, and the stopwatch."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from statistics import median
from typing import Literal

from pydantic import BaseModel, Field


class Change(BaseModel):
    text: str


class Review(BaseModel):
    area: Literal["payments", "docs", "other"]
    risk: int = Field(ge=1, le=5)
    reason: str


CHANGE = Change(text="Round refunds to the nearest cent instead of down.")


def print_median_ms(run: Callable[[], Awaitable[int]]) -> None:
    """`run` gives the risk in its answer. It is timed over as many runs as the program's argument says."""

    async def timed() -> float:
        start = time.perf_counter()
        risk = await run()
        elapsed_ms = 1000 * (time.perf_counter() - start)
        assert risk == 4, "the answer was not repaired"
        return elapsed_ms

    async def measure() -> float:
        return median([await timed() for _ in range(int(sys.argv[1]))])

    print(asyncio.run(measure()))
