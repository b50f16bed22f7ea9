"""Sums up calls for a report, in one pass and bounded memory per name."""

import heapq
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from spendgate.budgets.amounts import money
from spendgate.budgets.records import Entry
from spendgate.ledger.cells import MAX_NAME_CHARS, one_line

TOP = 10


@dataclass(slots=True)
class Group:
    nano_usd: int = 0
    calls: int = 0
    tokens: int = 0


@dataclass
class Summary:
    total: Group = field(default_factory=Group)
    tool_calls: int = 0
    by_model: defaultdict[str, Group] = field(default_factory=lambda: defaultdict(Group))
    by_step: defaultdict[str, Group] = field(default_factory=lambda: defaultdict(Group))
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cache_saved_nano: int = 0  # What reads saved against the input rate, less what writes cost above it.
    dearest: list[Entry] = field(default_factory=list)
    times: "array[float]" = field(default_factory=lambda: array("d"))  # Of each call; 0 where it is not known.
    costs: "array[float]" = field(default_factory=lambda: array("d"))  # Nano-dollars, only for drawing.


def summarize(entries: Iterable[Entry]) -> Summary:
    summary = Summary()
    dearest: list[tuple[int, int, Entry]] = []
    saved_per_million = 0
    for order, entry in enumerate(entries):
        nano_usd, tokens, model_calls, tool_calls = entry.amount
        _count(summary.total, nano_usd, model_calls, tokens)
        _count(summary.by_step[entry.label], nano_usd, model_calls, tokens)
        summary.tool_calls += tool_calls
        for index, line in enumerate(entry.lines):
            _count(summary.by_model[line.model], line.nano_usd, 0 if index else model_calls, line.tokens)
            summary.cache_read_tokens += line.cache_read_tokens
            summary.cache_write_tokens += line.cache_write_tokens
            saved_per_million += line.cache_read_tokens * (line.rates.input - line.rates.cache_read)
            saved_per_million -= line.cache_write_tokens * (line.rates.cache_write - line.rates.input)
        summary.times.append(entry.at)
        summary.costs.append(nano_usd)
        (heapq.heappush if len(dearest) < TOP else heapq.heappushpop)(dearest, (nano_usd, -order, entry))
    summary.cache_saved_nano = saved_per_million // 1_000_000
    summary.dearest = [entry for _, _, entry in sorted(dearest, reverse=True)]
    return summary


def _count(group: Group, nano_usd: int, calls: int, tokens: int) -> None:
    group.nano_usd += nano_usd
    group.calls += calls
    group.tokens += tokens


def ranked(groups: dict[str, Group], unnamed: str) -> list[tuple[str, Group]]:
    """Dearest first, with the long tail as one last group."""
    named = [(shown(name) or unnamed, group) for name, group in groups.items()]
    named.sort(key=lambda pair: -pair[1].nano_usd)
    if len(named) <= TOP + 1:
        return named
    rest = Group()
    for _, group in named[TOP:]:
        _count(rest, group.nano_usd, group.calls, group.tokens)
    return [*named[:TOP], (f"{len(named) - TOP:,} others", rest)]


def shown(name: str) -> str:
    return one_line(name[:MAX_NAME_CHARS])


def share(nano: int, whole_nano: int) -> float:
    return nano / whole_nano if whole_nano > 0 else 0.0


def cache_sentence(summary: Summary) -> str:
    read, written, saved = summary.cache_read_tokens, summary.cache_write_tokens, summary.cache_saved_nano
    if not read and not written:
        return "No cached tokens are recorded."
    effect = f"saved {money(saved)}" if saved >= 0 else f"cost an extra {money(-saved)}"
    return f"The cache {effect}: {read:,} tokens read, {written:,} written."
