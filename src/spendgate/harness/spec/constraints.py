"""What a profile forbids later layers to do: locks, bounds, and the ceiling that its `per_run` sets."""

import math
import re
from datetime import timedelta
from decimal import Decimal
from typing import Any, NamedTuple, get_origin

from pydantic import BaseModel

from spendgate.budgets.amounts import Limit, Limits
from spendgate.budgets.durations import format_duration, parse_duration
from spendgate.errors import BoundViolation, LockViolation, SpecError, UsageError
from spendgate.harness.spec.documents import Keys, SpecNode, dotted
from spendgate.harness.spec.layers import Profile
from spendgate.harness.spec.schema import Budgets, Open, Range, Spec, check, inner_model

PER_RUN = ("budgets", "per_run")
_STEP = re.compile(r"\[[^\]]+\]|[^.\[\]]+")


class Pattern:
    """A dotted path: `*` is any key, `[id]` one item and `[*]` any item."""

    def __init__(self, text: str, source: SpecNode, *, sections: bool = False) -> None:
        self.text, self.source = text, source
        self.steps: Keys = tuple(_STEP.findall(text))
        if dotted(self.steps) != text or not _exists(Spec, self.steps, sections):
            raise SpecError(f"{text!r} is not the path of a setting, so it would guard nothing (from {source.where})")
        # Keys are joined by NUL, which a written dot also matches: a model's name can hold dots.
        regex = "[.\0]".join("[^\0]+" if step in ("*", "[*]") else re.escape(step) for step in self.steps)
        self._regex = re.compile(regex + r"(\0.*)?", re.DOTALL)

    def covers(self, keys: Keys) -> bool:
        """Whether `keys` is at or under this path."""
        return bool(self._regex.fullmatch("\0".join(keys)))

    def names(self, keys: Keys) -> bool:
        return bool((match := self._regex.fullmatch("\0".join(keys))) and not match[1])


def _exists(model: type[BaseModel], steps: Keys, sections: bool) -> bool:
    """Whether the steps lead to a value in a spec, or to a section where that will do."""
    if not steps:
        return sections
    if steps[0] == "*" or steps[0] == "prices":  # Below that, a model's name can hold dots.
        return True
    if not (field := model.model_fields.get(steps[0])):
        return issubclass(model, Open)
    if (inner := inner_model(field.annotation)) is None:
        return True
    if get_origin(field.annotation) is None:
        return _exists(inner, steps[1:], sections)
    return any(_exists(inner, steps[skip:], sections) for skip in range(2, max(3, len(steps))))


def locks_of(profile: Profile) -> list[Pattern]:
    return [Pattern(text, profile.root.get("locks") or profile.root, sections=True) for text in profile.header.locks]


def check_locks(locks: list[Pattern], before: SpecNode, after: SpecNode) -> None:
    old = dict(before.leaves())
    for keys, node in after.leaves():
        for lock in locks:
            if not lock.covers(keys) or (keys not in old and node.value is None and keys[-1] in Limits._fields):
                continue
            if keys not in old or not _same(keys, old[keys].plain(), node.plain()):
                raise LockViolation(
                    f"{dotted(keys)} is locked by {lock.source.layer} (lock '{lock.text}'); it can't be changed (R1) "
                    f"(from {node.where})",
                    {"path": dotted(keys), "lock": lock.text},
                )


def _same(keys: Keys, old: object, new: object) -> bool:
    try:
        return old == new or (keys[-1] in ("deadline", "timeout") and parse_duration(old) == parse_duration(new))
    except UsageError:
        return False


class Bound(NamedTuple):
    path: Pattern
    low: Any  # Both ends are `Decimal`, or both `timedelta`; `None` is open.
    high: Any

    def applies(self, keys: Keys) -> bool:
        """A bound on a field of `per_run` covers the same field of each task's budget."""
        of_task = len(keys) == 4 and keys[::2] == ("tasks", "budget")
        return self.path.names(keys) or (of_task and self.path.names((*PER_RUN, keys[3])))

    def check(self, keys: Keys, value: object, set_by: str) -> None:
        if value is None:
            if self.high is not None and self.path.names(keys):
                raise self._breach(keys, "null", set_by, f"above the maximum {show(self.high)}")
            return
        size = _measure(keys, value)
        low, high = (_measure(keys, end) for end in (self.low, self.high))
        if any(end is not None and type(end) is not type(size) for end in (low, high)) or size is None:
            raise SpecError(
                f"{dotted(keys)} = {value!r} (set by {set_by}) can't be compared with the bound in "
                f"{self.path.source.where}; both must be numbers, or both durations"
            )
        if high is not None and size > high:
            raise self._breach(keys, show(size), set_by, f"above the maximum {show(high)}")
        if low is not None and size < low:
            raise self._breach(keys, show(size), set_by, f"below the minimum {show(low)}")

    def as_limit(self, keys: Keys) -> Any:
        """The maximum, as the limit of a budget field that no layer sets."""
        try:
            whole = self.high if keys[-1] in ("max_usd", "deadline") else int(self.high)
            return getattr(Limits.parse(**{keys[-1]: _measure(keys, whole)}), keys[-1])
        except (UsageError, TypeError):
            raise SpecError(f"{show(self.high)} can't bound {dotted(keys)} (from {self.path.source.where})") from None

    def _breach(self, keys: Keys, value: str, set_by: str, what: str) -> BoundViolation:
        return BoundViolation(
            f"{dotted(keys)} = {value} (set by {set_by}) is {what} that {self.path.source.layer} allows (R10)",
            {"path": dotted(keys), "bound": self.path.text},
        )


def bounds_of(profile: Profile) -> list[Bound]:
    return [
        _bound(text, ends, profile.root.value["bounds"].value[text]) for text, ends in profile.header.bounds.items()
    ]


def _bound(text: str, ends: Range, source: SpecNode) -> Bound:
    path = Pattern(text, source)
    given = [_measure(path.steps, end) for end in (ends.min, ends.max) if end is not None]
    if len(set(map(type, given))) != 1 or None in given or given != sorted(given):
        raise SpecError(
            f"bounds.{text}: give a min, a max or both, as numbers or as durations, the min not above the max "
            f"(from {source.where})"
        )
    return Bound(path, _measure(path.steps, ends.min), _measure(path.steps, ends.max))


def ceilings_of(profile: Profile, bounds: list[Bound]) -> list[Bound]:
    """A profile's own `per_run` values as maximums, wherever its bounds name no other."""
    if not (section := profile.root.get("budgets")):
        return []
    limits = check(Budgets, section.plain(), profile.root, ("budgets",)).per_run.limits
    return [
        Bound(Pattern(dotted(keys), profile.root.get(*keys) or section), None, _measure(keys, value))
        for keys, value in (((*PER_RUN, name), value) for name, value in limits._asdict().items())
        if value is not None and not any(bound.high is not None and bound.path.names(keys) for bound in bounds)
    ]


def _measure(keys: Keys, value: object) -> Any:
    """A value as a `Decimal` or a `timedelta`; `None` if it is neither."""
    if isinstance(value, Decimal | int | float) and not isinstance(value, bool):
        if not (isinstance(value, int) or math.isfinite(value)):
            return None
        if keys[-1] not in ("deadline", "timeout"):
            return Decimal(str(value))
        value = float(Decimal(value))
    try:
        if keys[-1] in (limit.setting for limit in Limit) and isinstance(
            value, str
        ):  # Such as "$2", which a budget accepts.
            return Decimal(getattr(Limits.parse(**{keys[-1]: value}), keys[-1]))
        return parse_duration(value)
    except UsageError:
        return None


def show(value: object) -> str:
    if isinstance(value, timedelta):
        return format_duration(value)
    return f"{value:f}" if isinstance(value, Decimal) else str(value)
