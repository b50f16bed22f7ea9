from pathlib import Path

import spendgate
from benchmarks.repair.task import CHANGE, print_median_ms

harness = spendgate.load(Path(__file__).with_name("harness.yaml"))


async def run() -> int:
    return (await harness.run("review", CHANGE)).output["risk"]


print_median_ms(run)
