from pathlib import Path

import spendgate
from benchmarks.repair.task import CHANGE, Review, print_median_ms

harness = spendgate.load(Path(__file__).with_name("harness.yaml"))


async def run() -> Review:
    return (await harness.run("review", CHANGE)).output


print_median_ms(run)
