"""A run that is long, or has many calls at once, or a large ledger."""

import json
import resource
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from socket import create_connection
from statistics import mean, median

from benchmarks import gateways
from benchmarks.lab import ROOT, SPENDGATE, Lab, Unavailable, cpu_seconds, free_port, peak_memory_mb, written_mb
from benchmarks.load import chat_body, drive, latencies_ms, open_streams
from benchmarks.tables import TARGET_HEADINGS, figure, table, target
from spendgate.testing import FakeProvider, Reply

_LEDGER_PAUSE_S = 2  # Long enough for a call's row to be written.


def endurance(lab: Lab) -> list[str]:
    upstream, calls = gateways.provider(lab), lab.size(50_000, 1000)
    runs = {"100": gateways.run(lab, upstream), f"{calls:,}": gateways.run(lab, upstream)}
    young, old = runs
    drive(runs[old], iter(range(calls - 100)))
    samples = latencies_ms(runs, chat_body(1), rounds=20, calls=9)
    memory = {name: peak_memory_mb(endpoint.pid) for name, endpoint in runs.items()}
    rows = [
        [f"Around call {name}", *map(figure, (median(values), mean(values), max(values), memory[name]))]
        for name, values in samples.items()
    ]
    slowdown = median(samples[old]) / median(samples[young])
    targets = [
        target(f"Median at call {old} ÷ at call {young}", slowdown, "at most", 1.2),
        target(f"Peak memory by call {old}", memory[old], "under", 100, " MB"),
    ]
    headings = ["One run", "Median ms", "Mean ms", "Slowest ms", "Peak memory, MB"]
    return [table(headings, rows), table(TARGET_HEADINGS, targets)]


def streams(lab: Lab) -> list[str]:
    wanted = lab.size(1000, 100)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    upstream = gateways.provider(lab, tokens=lab.size(40, 8), chunk_delay_s=0.25)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, most_files))  # The gateway starts with a shell's usual limit.
    endpoint = gateways.run(lab, upstream)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    together, whole = open_streams(endpoint, wanted)
    targets = [
        target("Streams open at once", together, "at least", wanted),
        target("Streams dropped", wanted - whole, "at most", 0),
        target("Peak memory", peak_memory_mb(endpoint.pid), "under", 300, " MB"),
    ]
    return [table(TARGET_HEADINGS, targets)]


def work(lab: Lab) -> list[str]:
    _, some, many = counts = lab.size((250, 1000, 4000), (25, 50, 100))
    cpu_s = {calls: _waiting_cpu_s(lab, calls) for calls in counts}
    ledger_rows = lab.size(20_000, 500)
    ledger_mb, rewritten_mb = _rewriting_mb(lab, ledger_rows)
    files = _files_of_one_call(lab)
    rows = [
        *([f"CPU seconds for {calls:,} waiting calls", figure(cpu_s[calls])] for calls in counts),
        [f"MB written by 48 calls in 10 s, on a ledger of {ledger_rows:,} rows", figure(rewritten_mb)],
        ["MB in that ledger", figure(ledger_mb)],
    ]
    growth = (cpu_s[many] / many) / (cpu_s[some] / some)
    targets = [
        target(f"CPU for each of {many:,} waiting calls ÷ for each of {some:,}", growth, "at most", 1.5),
        target("Written in those 10 s, less one copy of the ledger", rewritten_mb - ledger_mb, "at most", 10, " MB"),
        target("Source files that run for one call", len(files), "at most", 30),
    ]
    return [table(["Work", "Result"], rows), table(TARGET_HEADINGS, targets)]


def _waiting_cpu_s(lab: Lab, calls: int) -> float:
    """The cap has room for a few holds, and the provider answers none until all the other calls wait."""
    all_waiting = threading.Event()
    with Lab(lab.quick) as own, ThreadPoolExecutor() as pool:
        provider = own.enter_context(FakeProvider(Reply(tokens=1, input_tokens=1), record=False))
        endpoint = gateways.run(own, provider.env, max_usd=1)
        drive(endpoint, iter([1]), clients=1)
        provider.reply, before = Reply(tokens=1, input_tokens=1, wait_for=all_waiting), cpu_seconds(endpoint.pid)
        driving = pool.submit(drive, endpoint, iter(range(calls)), clients=calls, limit=16_000)
        try:
            _await_waiting(own, calls - 10)
        finally:
            all_waiting.set()
        driving.result()
        return cpu_seconds(endpoint.pid) - before


def _await_waiting(lab: Lab, calls: int) -> None:
    deadline = time.monotonic() + 30
    while json.loads(lab.run([SPENDGATE, "status", "--json"]))[0]["waiting"] < calls:
        if time.monotonic() > deadline:
            raise Unavailable(f"{calls} calls never waited at once")
        time.sleep(0.2)


def _rewriting_mb(lab: Lab, rows: int) -> tuple[float, float]:
    """The ledger's size, and what a second run on it writes."""
    upstream, ledger = gateways.provider(lab), lab.folder / "long.md"
    with Lab(lab.quick) as first:
        drive(gateways.run(first, upstream, f"--ledger={ledger}", max_usd=200), iter(range(rows)))
    endpoint = gateways.run(lab, upstream, f"--ledger={ledger}", max_usd=200)
    before, start = written_mb(endpoint.pid), time.monotonic()
    for call in range(1, 49):
        drive(endpoint, iter([1]), clients=1)
        time.sleep(max(0, start + call * lab.size(10, 1) / 48 - time.monotonic()))
    return ledger.stat().st_size / 1e6, written_mb(endpoint.pid) - before


def _files_of_one_call(lab: Lab) -> list[str]:
    port = free_port()
    traced = [sys.executable, ROOT / "benchmarks" / "traced.py", str(port)]
    endpoint = gateways.run(lab, gateways.provider(lab), program=traced)
    traces = []
    for _ in range(4):
        drive(endpoint, iter([1]), clients=1)
        time.sleep(_LEDGER_PAUSE_S)
        with create_connection(("127.0.0.1", port)) as connection, connection.makefile() as answer:
            traces.append(answer.read().split())
    # The first call also loads what the others find ready, and one call a minute looks its price up again.
    return sorted(traces[1:], key=len)[1]
