"""`spendgate spend --by` over a large store, while calls are being admitted."""

import json
import random
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from statistics import median

from benchmarks import stores
from benchmarks.lab import SPENDGATE, Lab, Unavailable, peak_memory_mb
from benchmarks.tables import TARGET_HEADINGS, figure, table, target
from spendgate import NamedBudgets
from spendgate.budgets.amounts import Amount
from spendgate.budgets.records import Entry, Line, Rates
from spendgate.budgets.store.connections import open_store
from spendgate.budgets.store.store import Store
from spendgate.budgets.store.transaction import Charge

_MONTH_S = 30 * 86_400
_RATES = Rates(3 * 10**9, 0, 0, 15 * 10**9)


def spend(lab: Lab) -> list[str]:
    calls = lab.size(1_000_000, 5000)
    rows, targets = [], []
    for workload, charges, keys in ("team", _team, "user,repo"), ("app", _app, "user"):
        urls = {"SQLite": stores.sqlite(lab), "PostgreSQL": lab.attempt("PostgreSQL", stores.postgresql)}
        for kind, url in urls.items():
            if url is None:
                continue
            NamedBudgets(url).set("org", max_usd=10**6)
            store = open_store(url)
            if kind == "SQLite":
                _fill(store, charges(calls))
            else:
                stores.copy_calls(urls["SQLite"], url)
            runs = [_report(lab, store, url, keys, calls) for _ in range(lab.size(3, 1))]
            seconds, memory_mb, commit_ms, idle_ms = map(median, zip(*runs, strict=True))
            name = f"{kind}, {workload}"
            rows.append([name, *map(figure, (seconds, memory_mb, commit_ms, idle_ms))])
            targets.append(target(f"{name}: time", seconds, "under", 2, " s"))
            targets.append(target(f"{name}: memory", memory_mb, "under", 200, " MB"))
    headings = [f"{calls:,} calls", "Seconds", "Peak MB", "Slowest commit meanwhile, ms", "Slowest commit before, ms"]
    return [table(headings, rows), table(TARGET_HEADINGS, targets)]


def _team(calls: int) -> Iterator[Charge]:
    """Thirty people in twenty repositories. A run makes fifty calls to two models, ten seconds apart."""
    chance, start = random.Random(1), time.time() - _MONTH_S - 600
    for number in range(calls):
        run, step = divmod(number, 50)
        if step == 0:
            user = f"person-{chance.randrange(30)}"
            tags = {"user": user, "repo": f"acme/service-{chance.randrange(20)}", "branch": f"change-{run // 4}"}
        at = start + _MONTH_S * run * 50 / calls + 10 * step
        yield _charge(number, at, ["org", f"org/{user}"], tags, f"run-{run}", "large" if step % 5 else "small")


def _app(calls: int) -> Iterator[Charge]:
    """Each call is for one of 10,000 users, at random, so that hardly any two share a row of the summary."""
    chance, start = random.Random(2), time.time() - _MONTH_S
    for number in range(calls):
        user = str(chance.randrange(10_000))
        yield _charge(number, start + _MONTH_S * number / calls, ["org", f"org/{user}"], {"user": user}, "", "small")


def _charge(number: int, at: float, budgets: list[str], tags: dict[str, str], run: str, model: str) -> Charge:
    line = Line(model, _RATES, 1000 + number % 900, output_tokens=number % 400)
    entry = Entry(1, at, "", (line,), tags=tags, run=run, provider="anthropic", request_id=f"req_{number:024}")
    return Charge(f"{number:036}", budgets, entry, entry.amount)


def _fill(store: Store, charges: Iterator[Charge]) -> None:
    while batch := list(islice(charges, 2000)):
        with store.transaction() as transaction:
            transaction.record(batch)


def _report(lab: Lab, store: Store, url: str, keys: str, calls: int) -> tuple[float, float, float, float]:
    def commit_ms() -> float:
        """A transaction that takes the lock and writes, as admission does."""
        time.sleep(0.005)
        started = time.perf_counter()
        with store.transaction() as transaction:
            transaction.add_spend({("org", 0): Amount(1)})
        return (time.perf_counter() - started) * 1000

    before, meanwhile, memory_mb = max(commit_ms() for _ in range(100)), 0.0, 0.0
    with (lab.folder / "spend.json").open("w+") as output:
        started = time.perf_counter()
        process = lab.start([SPENDGATE, "spend", "org", "--by", keys, "--format=json", "--store", url], stdout=output)
        while process.poll() is None:
            with suppress(OSError):
                memory_mb = max(memory_mb, peak_memory_mb(process.pid))
            meanwhile = max(meanwhile, commit_ms())
        seconds = time.perf_counter() - started
        output.seek(0)
        if process.returncode or sum(row["calls"] for row in json.load(output)) != calls:
            raise Unavailable("`spendgate spend` did not report every call")
    return seconds, memory_mb, meanwhile, before
