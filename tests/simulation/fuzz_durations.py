"""`python -m tests.simulation.fuzz_durations SECONDS`: the duration parser against a second reading of its rules."""

import math
import random
import string
import sys
import time
from datetime import timedelta
from fractions import Fraction
from itertools import groupby

from spendgate.budgets.durations import format_duration, parse_duration
from spendgate.errors import UsageError

UNIT_MS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
LONGEST_MS = 36_500 * UNIT_MS["d"]
NOISE = (*UNIT_MS, *" \t\n\0.,-+_eEMS", "\xa0", "\ufeff", "\ud800", "٣", "５", "²", "µs", "inf", "nan", "9" * 5000)
ODDITIES = (None, True, b"5s", [], math.nan, math.inf, -0.0, 5e-324, 10**5000, timedelta.max, timedelta.min)


def random_value(dice):
    def digits():
        return "".join(dice.choices("00159", k=dice.choice((1, 1, 1, 2, 3, 5, 18, 19))))

    if dice.random() < 0.1:
        size = dice.choice((1, 1, -1)) * 10 ** dice.uniform(-12, 14)
        return dice.choice((dice.choice(ODDITIES), size, int(size), timedelta(milliseconds=size)))
    text = "".join(digits() + f".{digits()}" * (dice.random() < 0.2) + unit for unit in UNIT_MS if dice.random() < 0.4)
    for _ in range(dice.choice((0, 0, 1, 1, 3))):
        at = dice.randint(0, len(text))
        text = text[:at] + dice.choice(("", *NOISE)) + text[at + dice.randrange(2) :]
    return text


def expected_ms(value):
    """None for what must be refused."""
    if isinstance(value, str):
        ms = text_ms(value.strip())
    elif isinstance(value, timedelta):
        ms = Fraction(value // timedelta(microseconds=1), 1000)
    else:
        ms = Fraction(value) * 1000 if type(value) is int or (type(value) is float and math.isfinite(value)) else None
    return ms if ms is not None and 0 <= ms <= LONGEST_MS else None


def text_ms(text):
    words = ["".join(run) for _, run in groupby(text, lambda character: character in string.digits + ".")]
    numbers, units = words[::2], words[1::2]
    if not units or len(numbers) != len(units) or units != [unit for unit in UNIT_MS if unit in units]:
        return None
    if any(n.count(".") > 1 or not all(0 < len(part) <= 18 for part in n.split(".")) for n in numbers):
        return None
    pieces = [Fraction(number) * UNIT_MS[unit] for number, unit in zip(numbers, units, strict=True)]
    return sum(pieces) if all(piece.denominator == 1 for piece in pieces) else None


def check(seed):
    """Returns whether the value was a duration."""
    value = random_value(random.Random(seed))
    expected = expected_ms(value)
    try:
        duration = parse_duration(value)
    except UsageError:
        assert expected is None, f"{value!r} was refused"
        return False
    assert expected is not None, f"{value!r} was accepted"
    error_ms = abs(Fraction(duration // timedelta(microseconds=1), 1000) - expected)
    assert error_ms <= (0 if isinstance(value, str) else Fraction(1, 1000)), f"{value!r} was read as {duration}"
    assert abs(parse_duration(format_duration(duration)) - duration) <= timedelta(microseconds=501), duration
    return True


if __name__ == "__main__":
    end, seed, accepted, failed = time.monotonic() + float(sys.argv[1]), 0, 0, 0
    while time.monotonic() < end:
        try:
            accepted += check(seed)
        except Exception as error:
            if (failed := failed + 1) <= 10:
                print(f"seed {seed}: {error!r:.200}")
        seed += 1
    print(f"{seed:,} values, {accepted:,} of them durations, {failed} failures")
    sys.exit(failed > 0)
