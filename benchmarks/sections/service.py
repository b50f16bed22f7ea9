"""Calls a second through `spendgate serve`."""

from collections.abc import Mapping
from statistics import median

from benchmarks import gateways
from benchmarks import stores as store_set_up
from benchmarks.lab import Lab
from benchmarks.load import Endpoint, drive, for_seconds
from benchmarks.peers import servers
from benchmarks.tables import TARGET_HEADINGS, figure, ratio, table, target


def throughput(lab: Lab) -> list[str]:
    upstream = gateways.provider(lab)
    endpoints = {
        "spendgate": lab.attempt("spendgate", gateways.serve, upstream, store_set_up.sqlite(lab)),
        "hardcap": lab.attempt("hardcap", servers.hardcap, upstream),
        "LiteLLM strict": lab.attempt("LiteLLM strict", servers.litellm, upstream),
        "The provider alone": gateways.direct(upstream),
    }
    rates = _rates(lab, endpoints)
    goal = target("Calls a second ÷ hardcap", ratio(rates["spendgate"], rates["hardcap"]), "at least", 2)
    return [table(["", *rates], [["Calls a second", *map(figure, rates.values())]]), table(TARGET_HEADINGS, [goal])]


def stores(lab: Lab) -> list[str]:
    upstream = gateways.provider(lab)
    calls, budgets = lab.size((1_000_000, 10_000), (5000, 100))
    full = f"{calls:,} calls and {budgets:,} budgets"

    def serve(_: Lab, kind: str, filled: bool) -> Endpoint:
        store = store_set_up.sqlite(lab) if kind == "SQLite" else store_set_up.postgresql(lab)
        endpoint = gateways.serve(lab, upstream, store)
        if filled:
            drive(endpoint, iter(range(2)), clients=1)
            store_set_up.fill(store, calls, budgets)
        return endpoint

    rows, targets = [], []
    for kind, goal in ("SQLite", 2000), ("PostgreSQL", 500):
        endpoints = {state: lab.attempt(kind, serve, kind, state == full) for state in ("new", full)}
        for clients in 32, 200:
            name, rates = f"{kind}, {clients} clients", _rates(lab, endpoints, clients)
            rows.append([name, *map(figure, rates.values())])
            targets.append(target(f"{name}: calls a second", rates["new"], "at least", goal))
            targets.append(target(f"{name}: full ÷ new", ratio(rates[full], rates["new"]), "at least", 0.9))
    return [table(["Calls a second", "New store", f"With {full}"], rows), table(TARGET_HEADINGS, targets)]


def _rates(lab: Lab, endpoints: Mapping[str, Endpoint | None], clients: int = 32) -> dict[str, float | None]:
    samples: dict[str, list[float]] = {name: [] for name, endpoint in endpoints.items() if endpoint}
    for seconds in lab.size([1, 2, 2, 2, 2, 2], [0.1, 0.3]):
        for name, rates in samples.items():
            rates.append(drive(endpoints[name], for_seconds(seconds), clients))
    return {name: median(samples[name][1:]) if name in samples else None for name in endpoints}  # One turn to warm up.
