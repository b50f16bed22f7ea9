"""The ledger commands, as whole processes."""

import os
import shutil
import sys
import time
from collections import defaultdict
from decimal import Decimal
from pathlib import Path
from statistics import median

from benchmarks.lab import ROOT, SPENDGATE, Command, Lab, Unavailable
from benchmarks.peers.installs import folder_of
from benchmarks.tables import TARGET_HEADINGS, figure, ratio, table, target

BARE, REMARK = "`python -c pass`", "VisiMark's parser"
_ROW = ["Step=next", "Model=large", "InputTok=4200", "OutputTok=850", "InCostPerM=3.00", "OutCostPerM=15.00"]
_OURS = {
    "`eval --get`": [SPENDGATE, "eval", "ledger.md", "--get", "calls.spent"],
    "`gate`": [SPENDGATE, "gate", "ledger.md", *_ROW],
    "`record`": [SPENDGATE, "record", "ledger.md", *_ROW],
}
_DOCUMENT = """# A long task

```vmark #rates
param budget precision 2 = default 90000.00
```

| Step | Model | InputTok | OutputTok | InCostPerM | OutCostPerM | Cost |
|---|---|--:|--:|--:|--:|--:|
{rows}

```vmark #calls
Cost = ROUND((InputTok * InCostPerM + OutputTok * OutCostPerM) / 1000000, 4)
spent = SUM(Cost)
remaining = rates.budget - spent

assert spent <= rates.budget
```

It has cost **${spent}**<!--vmark=calls.spent--> so far.
"""


def ledger(lab: Lab) -> list[str]:
    remark = lab.attempt(REMARK, _remark)
    sizes = lab.size({5: 21, 1000: 11, 10_000: 7, 100_000: 3}, {5: 2, 1000: 1})
    ms: dict[tuple[int, str], float] = {}
    for rows, rounds in sizes.items():
        document = _document(rows)
        commands = {**_OURS, BARE: [sys.executable, "-c", "pass"]}
        samples, memory_mb = defaultdict(list), 0.0
        for turn in range(rounds + 1):
            slow_peer = {REMARK: remark} if remark and rows <= 10_000 and (turn < 3 or rows == 5) else {}
            for name, command in (commands | slow_peer).items():
                (lab.folder / "ledger.md").write_text(document)
                elapsed_ms, peak_mb = _timed(lab, command)
                samples[name].append(elapsed_ms)
                memory_mb = max(memory_mb, peak_mb if name in _OURS else 0)
        ms |= {(rows, name): median(values[1:]) for name, values in samples.items()}  # The first turn warms caches.

    def slowest(rows: int) -> float | None:
        return max(ms[rows, name] for name in _OURS) if rows in sizes else None

    targets = [
        target(f"Slowest command at 5 rows ÷ {BARE}", ratio(slowest(5), ms[5, BARE]), "at most", 5),
        target(f"The same ÷ {REMARK}", ratio(slowest(5), ms.get((5, REMARK))), "at most", 0.333),
        target(f"At 10,000 rows ÷ {BARE}", ratio(slowest(10_000), ms.get((10_000, BARE))), "at most", 15),
        target("At 100,000 rows ÷ at 10,000", ratio(slowest(100_000), slowest(10_000)), "at most", 10),
        target(f"Peak memory at {max(sizes):,} rows", memory_mb, "under", 500, " MB"),
    ]
    names = [*_OURS, BARE, REMARK]
    figures = [[f"{rows:,} rows", *(figure(ms.get((rows, name))) for name in names)] for rows in sizes]
    return [table(["Median ms", *names], figures), table(TARGET_HEADINGS, targets)]


def _remark(lab: Lab) -> Command:
    script = shutil.copy(ROOT / "benchmarks" / "peers" / "remark_parse.mjs", folder_of("remark"))
    return ["node", script, "ledger.md"]


def _document(rows: int) -> str:
    lines, spent = [], Decimal(0)
    for step in range(rows):
        read, written = 1000 + step * 7919 % 90_000, 50 + step * 613 % 4000
        cost = Decimal((read * 3 + written * 15 + 50) // 100).scaleb(-4)
        spent += cost
        lines.append(f"| step {step} | large | {read} | {written} | 3.00 | 15.00 | {cost} |")
    return _DOCUMENT.format(rows="\n".join(lines), spent=spent)


def _timed(lab: Lab, command: Command) -> tuple[float, float]:
    """Milliseconds, and peak megabytes."""
    start = time.perf_counter()
    process = lab.start(command)
    _, status, usage = os.wait4(process.pid, 0)
    elapsed_ms = 1000 * (time.perf_counter() - start)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise Unavailable(f"`{Path(command[0]).name} {command[1]}` ended with code {process.returncode}")
    return elapsed_ms, usage.ru_maxrss * 1024 / 1e6
