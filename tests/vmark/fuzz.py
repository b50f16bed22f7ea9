"""Damages random documents and takes each through every command: `python -m tests.vmark.fuzz SECONDS`."""

import sys
import time
from itertools import count
from random import Random

from spendgate.vmark import Evaluation, check, parse, repair, report
from spendgate.vmark.explanation import as_lines, explain
from spendgate.vmark.listing import Listing
from tests.vmark.documents import drawn

SCRAPS = [
    *'|\\*_`<>[]()#"-.,=^~ \t\n\r\x1b\xa0é',
    "",
    "",
    "\n\n",
    "> ",
    "<!--",
    "-->",
    "```",
    "param ",
    " is ",
    "&amp;",
]


def damaged(seed):
    random = Random(seed)
    text = drawn(random)
    for _ in range(random.randrange(8)):
        at = random.randrange(len(text))
        text = text[:at] + random.choice(SCRAPS) + text[at + random.choice([0, 0, 1, 3]) :]
    return text.encode()


def exercise(data):
    """Returns what `fmt` makes of the document, once and twice."""
    document = parse(data)
    report.as_text(check(Evaluation(document)), "f.md")
    listing = Listing(document, {})
    list(listing.values()), list(listing.complaints()), list(listing.assertions()), list(as_lines(explain(document)))
    once = repair(document, dates=True).data
    return once, repair(parse(once), dates=True).data


if __name__ == "__main__":
    end = time.monotonic() + float(sys.argv[1])
    for seed in count():
        try:
            once, twice = exercise(damaged(seed))
            if once != twice:
                print(
                    seed,
                    [pair for pair in zip(once.split(b"\n"), twice.split(b"\n"), strict=False) if pair[0] != pair[1]][
                        :1
                    ],
                    flush=True,
                )
        except Exception as error:
            print(seed, repr(error), flush=True)
        if time.monotonic() > end:
            sys.exit(f"{seed + 1} documents")
