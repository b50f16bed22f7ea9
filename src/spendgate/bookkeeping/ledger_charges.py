"""The calls in ledgers, in the form that the store gives its own."""

import os
from collections.abc import Iterable, Iterator

from spendgate.budgets.folders import state_folder
from spendgate.budgets.periods import Period
from spendgate.budgets.store.transaction import Charge
from spendgate.ledger.overlap import SeenCalls
from spendgate.ledger.reading import read_ledger


def own_ledgers(span: Period) -> list[str]:
    """Those that runs have left in the state folder, but for any that was last written before the span."""
    return [
        str(path) for path in sorted((state_folder() / "ledgers").glob("*.md")) if path.stat().st_mtime >= span.start
    ]


def ledger_charges(paths: Iterable[str], span: Period, warnings: list[str]) -> Iterator[Charge]:
    """One ledger at a time, and each call once. Whatever makes the figures doubtful is added to `warnings`."""
    seen = SeenCalls()
    for path in {os.path.realpath(path): path for path in paths}.values():
        history = read_ledger(path)
        verdict = history.verdict
        if verdict.at_most_nano is None or verdict.at_most_nano > verdict.spent.nano_usd:
            warnings.append(f"{path} has a run that has not closed, and may have spent more than its rows say")
        if not verdict.passes:
            warnings.append(f"{path} does not pass `spendgate check`; run that to see why")
        for entry in seen.new_in(history):
            if span.start <= entry.at < span.end:
                yield Charge(f"{os.path.basename(path)}#{entry.step}", [], entry, entry.amount)
