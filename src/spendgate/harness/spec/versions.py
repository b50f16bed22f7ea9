"""Version ranges as npm writes them: `^1`, `~1.4`, `>=1.0,<2`, `1.x`, `1.2 - 2`, `*`, `a || b`."""

import operator
import re
from collections.abc import Mapping
from typing import TypeVar

from spendgate.errors import SpecError

SEMVER = r"^([0-9]{1,18})\.([0-9]{1,18})\.([0-9]{1,18})(-[0-9A-Za-z.-]+)?(\+[0-9A-Za-z.-]+)?$"
_COMPARATOR = re.compile(r"(\^|~|[<>]=?|=|)v?((?:[0-9]{1,18}|[xX*])(?:\.(?:[0-9]{1,18}|[xX*])){0,2})")
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

T = TypeVar("T")


def best_match(candidates: Mapping[str, T], wanted: str) -> T | None:
    """The candidate whose version is written as `wanted`, else the highest release in that range."""
    if wanted in candidates:
        return candidates[wanted]
    releases = {
        tuple(map(int, match.groups()[:3])): candidate
        for version, candidate in candidates.items()
        if (match := re.match(SEMVER, version)) and not match[4]
    }
    matching = [version for version in releases if any(_in_range(version, part) for part in wanted.split("||"))]
    return releases[max(matching)] if matching else None


def _in_range(version: tuple[int, ...], text: str) -> bool:
    text = re.sub(r"^(\S+) - (\S+)$", r">=\1 <=\2", text.strip())
    return all(_compares(version, word) for word in re.sub(r"([<>=^~]) +", r"\1", text).replace(",", " ").split())


def _compares(version: tuple[int, ...], word: str) -> bool:
    if not (match := _COMPARATOR.fullmatch(word)):
        raise SpecError(f"{word!r} is not a version range such as 2, ^1.4 or >=1.0,<2")
    sign = match[1]
    given = tuple(map(int, re.findall("[0-9]+", re.split("[xX*]", match[2])[0])))
    if sign in _ORDERINGS:
        return bool(_ORDERINGS[sign](version[: len(given)], given))
    first_nonzero = next((place for place, number in enumerate(given) if number), 2)
    fixed = min(len(given), {"^": first_nonzero + 1, "~": 2}.get(sign, 3))
    return version >= given and version[:fixed] == given[:fixed]
