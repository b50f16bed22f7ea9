"""What `spendgate run` costs in time and memory."""

import resource
import time
from statistics import mean, median

from benchmarks import gateways
from benchmarks.lab import Lab, peak_memory_mb
from benchmarks.load import chat_body, drive, latencies_ms, open_streams
from benchmarks.peers import servers
from benchmarks.tables import TARGET_HEADINGS, figure, ratio, table, target

NAMES = ("spendgate", "hardcap", "LiteLLM strict")


def latency(lab: Lab) -> list[str]:
    upstream = gateways.provider(lab)
    started = {
        "direct": gateways.direct(upstream),
        "spendgate": gateways.run(lab, upstream),
        "hardcap": lab.attempt("hardcap", servers.hardcap, upstream),
        "LiteLLM strict": lab.attempt("LiteLLM strict", servers.litellm, upstream),
    }
    endpoints = {name: endpoint for name, endpoint in started.items() if endpoint}
    rows, targets = [], []
    for case, body, calls in (
        ("1 KB", chat_body(1), 40),
        ("400 KB", chat_body(400), 10),
        ("500-chunk stream", chat_body(1, stream=True), 5),
    ):
        samples = latencies_ms(endpoints, body, lab.size(12, 1), calls)
        alone = median(samples.pop("direct"))
        added = {name: median(values) - alone for name, values in samples.items()}
        rows.append([case, *(figure(added.get(name)) for name in NAMES), figure(alone)])
        for peer, share in ("hardcap", 0.5), ("LiteLLM strict", 0.05):
            targets.append(target(f"{case}, ÷ {peer}", ratio(added["spendgate"], added.get(peer)), "at most", share))
    memory = [figure(peak_memory_mb(endpoints[name].pid) if name in endpoints else None) for name in NAMES]
    return [
        table(["Added median ms", *NAMES, "The provider alone"], [*rows, ["Peak memory afterwards, MB", *memory, ""]]),
        table(TARGET_HEADINGS, targets),
    ]


def launch(lab: Lab) -> list[str]:
    upstream = gateways.provider(lab)
    redis_port = lab.attempt("hardcap", servers.redis)

    def timed(_: Lab, name: str) -> tuple[float, float]:
        with Lab(lab.quick) as own:
            own.env = lab.env  # The store outlives a run, as it does for a user.
            start = time.perf_counter()
            if name == "spendgate":
                endpoint = gateways.run(own, upstream)
            elif name == "hardcap":
                endpoint = servers.hardcap(own, upstream, redis_port=redis_port)
            else:
                endpoint = servers.litellm(own, upstream)
            ready = time.perf_counter()
            drive(endpoint, iter([1]), clients=1)
            return 1000 * (ready - start), 1000 * (time.perf_counter() - start)

    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in NAMES}
    for name in ["spendgate", "hardcap"] * lab.size(11, 2) + ["LiteLLM strict"] * lab.size(1, 0):
        if sample := lab.attempt(name, timed, name):
            samples[name].append(sample)
    ready, answered = ([median(s[i] for s in samples[n]) if samples[n] else None for n in NAMES] for i in (0, 1))
    rows = [
        ["The child starts, or the port opens", *map(figure, ready)],
        ["The first call is answered", *map(figure, answered)],
    ]
    goal = target("Until the child starts, ÷ hardcap's launch", ratio(ready[0], ready[1]), "at most", 0.5)
    return [table(["Median ms until", *NAMES], rows), table(TARGET_HEADINGS, [goal])]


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
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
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
