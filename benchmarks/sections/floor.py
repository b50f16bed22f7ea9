"""How much of the gateway's cost its libraries and the sync leave no way around."""

import sys
from statistics import median

from benchmarks import gateways
from benchmarks.lab import ROOT, Lab, free_port
from benchmarks.load import Endpoint, chat_body, drive, for_seconds, latencies_ms
from benchmarks.peers import servers
from benchmarks.tables import figure, table

BARE, SYNCED = "aiohttp alone", "aiohttp and one sync"


def floor(lab: Lab) -> list[str]:
    upstream, home = gateways.provider(lab), lab.env["HOME"]
    started = {
        BARE: _relay(lab, upstream),
        SYNCED: _relay(lab, upstream, f"{home}/relay.db"),
        "spendgate": gateways.run(lab, upstream),
        "hardcap": lab.attempt("hardcap", servers.hardcap, upstream),
    }
    endpoints = {name: endpoint for name, endpoint in started.items() if endpoint}
    rows = []
    for kilobytes, calls in (1, 40), (400, 10):
        contestants = {"direct": gateways.direct(upstream), **endpoints}
        samples = latencies_ms(contestants, chat_body(kilobytes), lab.size(12, 1), calls)
        added = {name: median(values) - median(samples["direct"]) for name, values in samples.items()}
        rows.append([f"Added median ms, {kilobytes} KB", *(figure(added.get(name)) for name in started)])

    endpoints["spendgate"] = gateways.serve(lab, upstream, f"{home}/serve.db")
    turns = [{name: drive(each, for_seconds(1)) for name, each in endpoints.items()} for _ in range(lab.size(5, 1))]
    rates = (median(turn[name] for turn in turns) if name in endpoints else None for name in started)
    return [table(["Gateway", *started], [*rows, ["Calls a second, 32 clients", *map(figure, rates)]])]


def _relay(lab: Lab, upstream: gateways.Upstream, *database: str) -> Endpoint:
    port = free_port()
    process = lab.start([sys.executable, ROOT / "benchmarks" / "relay.py", str(port), *database], upstream)
    lab.await_port(process, port)
    return Endpoint(f"http://127.0.0.1:{port}/v1", "none", process.pid)
