"""spendgate inside a Python program."""

import sys
import time
from pathlib import Path
from statistics import median

from benchmarks import gateways
from benchmarks.lab import IMPORT_PATH, Lab
from benchmarks.peers.installs import folder_of
from benchmarks.tables import TARGET_HEADINGS, figure, ratio, table, target
from benchmarks.workloads import english


def harness(lab: Lab) -> list[str]:
    peer = lab.attempt("Pydantic AI", lambda _: folder_of("pydantic-ai") / "bin" / "python")
    ours, theirs = [], []
    for _ in range(lab.size(5, 1)):
        ours.append(_repair_ms(lab, sys.executable, "with_spendgate"))
        theirs += [_repair_ms(lab, peer, "with_pydantic_ai")] if peer else []
    ours_ms, theirs_ms = median(ours), median(theirs) if theirs else None
    command = [sys.executable, "-m", __name__, str(lab.size(2000, 30))]
    plain_ms, instrumented_ms = map(float, lab.run(command, {**gateways.provider(lab), **IMPORT_PATH}).split())
    rows = [
        ["A run with one repair, spendgate", figure(ours_ms)],
        ["The same in Pydantic AI", figure(theirs_ms)],
        ["A 1 KB call with the `openai` client", figure(plain_ms)],
        ["The same, instrumented, without a ledger", figure(instrumented_ms)],
    ]
    targets = [
        target("A run with one repair ÷ Pydantic AI", ratio(ours_ms, theirs_ms), "at most", 0.05),
        target("Added by instrumenting", instrumented_ms - plain_ms, "under", 0.3, " ms"),
    ]
    return [table(["In process", "Median ms"], rows), table(TARGET_HEADINGS, targets)]


def _repair_ms(lab: Lab, python: str | Path, module: str) -> float:
    return float(lab.run([python, "-m", f"benchmarks.repair.{module}", str(lab.size(200, 10))], IMPORT_PATH))


def _print_call_times(calls: int) -> None:
    """Runs as a program of its own, to have the lab's environment."""
    import openai

    import spendgate

    with spendgate.budget(max_usd=gateways.AMPLE_USD) as run:
        samples = {openai.OpenAI(): [], run.instrument(openai.OpenAI()): []}
        for step in range(calls):
            messages = [{"role": "user", "content": f"{step} {english(250)}"}]
            for client, times in samples.items():
                start = time.perf_counter()
                client.chat.completions.create(model="gpt-4o", messages=messages, max_tokens=1000)
                times.append(1000 * (time.perf_counter() - start))
    print(*map(median, samples.values()))


if __name__ == "__main__":
    _print_call_times(int(sys.argv[1]))
