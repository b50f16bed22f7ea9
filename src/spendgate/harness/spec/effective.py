"""A spec after every layer, lock and bound: its values, where each came from, and the limits of a run."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from spendgate.budgets.amounts import Limits
from spendgate.errors import BoundViolation, NotFound, UsageError
from spendgate.harness.spec.constraints import (
    PER_RUN,
    Bound,
    Pattern,
    bounds_of,
    ceilings_of,
    check_locks,
    locks_of,
    show,
)
from spendgate.harness.spec.documents import Items, Keys, Layer, SpecNode, dotted
from spendgate.harness.spec.layers import Stack, read_stack
from spendgate.harness.spec.merging import Merger
from spendgate.harness.spec.prices import prices_of, prices_under_cap
from spendgate.harness.spec.schema import Models, Spec, check
from spendgate.metering.pricing.price import Price

Sourced = dict[str, tuple[Any, str]]
"""For each limit that is set: its value, and what set it."""


def load_spec(
    path: str | os.PathLike[str], *, env: str | None = None, profile_dirs: Sequence[str | os.PathLike[str]] = ()
) -> "EffectiveSpec":
    """Read and merge a spec without importing anything that it names."""
    return EffectiveSpec(read_stack(Path(path), env, profile_dirs))


class EffectiveSpec:
    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.folder = stack.app.layer.file.absolute().parent
        self.layers = tuple(root.layer.name for root in stack.roots)
        self.locks: list[Pattern] = []
        self.bounds: list[Bound] = []
        self.given_middleware: dict[str, SpecNode] = {}  # By `[id]`, as the profiles set it, before the app's changes.
        self._merged: dict[Layer, SpecNode] = {}  # The spec as it stood after each layer.
        self.root, ceilings = self._merge()
        self.spec = check(Spec, self.root.plain(), self.root)
        for keys, node in self.root.leaves():
            for bound in [b for b in self.bounds if b.applies(keys)] + [c for c in ceilings if c.path.names(keys)]:
                bound.check(keys, node.plain(), node.where)
        self._sources = {task: self._limit_sources(task) for task in (None, *self.spec.tasks)}
        self._limits = {task: Limits(**{n: v for n, (v, _) in found.items()}) for task, found in self._sources.items()}
        self.prices = self._prices(ceilings)

    def _merge(self) -> tuple[SpecNode, list[Bound]]:
        merger, ceilings = Merger(self.stack.app), []
        profiles = {profile.root.layer: profile for profile in self.stack.profiles}
        for root in self.stack.roots:
            before = merger.root
            merger.add(root)
            self._merged[root.layer] = merger.root
            check_locks(self.locks, before, merger.root)
            if profile := profiles.get(root.layer):
                bounds = bounds_of(profile)
                items = node.value if (node := merger.root.get("middleware")) and isinstance(node.value, Items) else {}
                given = self.given_middleware
                self.given_middleware = {**items, **given} if profile.app_owned else {**given, **items}
                self.locks += locks_of(profile)
                self.bounds += bounds
                ceilings += ceilings_of(profile, bounds)
        return merger.root, ceilings

    def _limit_sources(self, task: str | None) -> Sourced:
        places: list[tuple[Keys, Limits]] = [(PER_RUN, self.spec.budgets.per_run.limits)]
        if task is not None:
            places.insert(0, (("tasks", task, "budget"), self.spec.tasks[task].budget.limits))
        sources: Sourced = {}
        for name in Limits._fields:
            offers = []
            for place, limits in places:
                keys = (*place, name)
                if (node := self.root.get(*keys)) and node.value is not None:
                    offers.append((getattr(limits, name), f"{dotted(keys)} in {node.where}"))
                    continue
                for bound in self.bounds:
                    if bound.high is not None and bound.path.names(keys):
                        offers.append(
                            (bound.as_limit(keys), f"the bound {bound.path.text} in {bound.path.source.where}")
                        )
            if offers:
                sources[name] = min(offers, key=lambda offer: offer[0])
        return sources

    def _prices(self, ceilings: list[Bound]) -> dict[str, Price]:
        """Prices by model name and by alias."""
        places = [(*PER_RUN, "max_usd"), *(("tasks", task, "budget", "max_usd") for task in self.spec.tasks)]
        caps = {
            *(
                b.path.source.layer
                for b in self.bounds + ceilings
                if b.high is not None and any(map(b.applies, places))
            ),
            *(lock.source.layer for lock in self.locks for at in places if lock.covers(at) and self.root.get(*at)),
        }
        capping = next((profile for profile in self.stack.profiles if profile.root.layer in caps), None)
        if capping is None:
            return prices_of(self.spec.models)
        # The organisation's profiles come first. Under one of their caps, the app's own profiles are part of the app.
        last = [profile for profile in self.stack.profiles if profile.app_owned == capping.app_owned][-1]
        baseline = self._merged[last.root.layer]
        models = check(Models, node.plain() if (node := baseline.get("models")) else {}, baseline, ("models",))
        return prices_under_cap(self.spec.models, self.root, models, capping.root.layer.name)

    @property
    def allowed_models(self) -> list[str] | None:
        """The models that `allowed_aliases` stand for; `None` allows any."""
        models = self.spec.models
        if models.allowed_aliases is None:
            return None
        return [models.aliases.get(alias, alias) for alias in models.allowed_aliases]

    def origin(self, path: str) -> str | None:
        """The layer that set the value at a dotted path; `None` for a default."""
        return next((node.layer.name for keys, node in self.root.leaves() if dotted(keys) == path), None)

    def run_budget(self, task: str | None, overrides: Mapping[str, object] | Limits | None = None) -> Limits:
        """The tightest of `per_run`, the task's budget and the caller's, who may only lower what is overridable."""
        try:
            limits = self._limits[task]
        except KeyError:
            raise NotFound(f"no task {task!r}; the tasks are {sorted(self.spec.tasks)}") from None
        if overrides is None:
            return limits
        if isinstance(overrides, Limits):
            overrides = {name: value for name, value in overrides._asdict().items() if value is not None}
        if not isinstance(overrides, Mapping):
            raise BoundViolation("invalid budget override: give a mapping such as {'max_usd': 0.1}")
        place = PER_RUN if task is None else ("tasks", task, "budget")
        allowed = Limits._fields if task is None else self.spec.tasks[task].budget.overridable
        for name in overrides:
            if name not in allowed:
                path = dotted((*place, str(name)))
                raise BoundViolation(
                    f"{path} can't be overridden per run; overridable: {list(allowed)}", {"path": path}
                )
        lowered = _parse_overrides(overrides)
        for name, value in lowered.items():
            keys = (*place, name)
            if value is None or (getattr(limits, name) is not None and value > getattr(limits, name)):
                raise BoundViolation(f"a run may only lower {dotted(keys)} (R10)", {"path": dotted(keys)})
            for bound in self.bounds:
                if bound.applies(keys):
                    bound.check(keys, value, "the caller")
        return limits._replace(**lowered)

    def describe(self, prefix: str = "") -> dict[str, Any]:
        """What `spec explain` shows, as JSON data."""

        def limits(task: str | None) -> dict[str, object]:
            return {name: {"value": show(value), "from": by} for name, (value, by) in self._sources[task].items()}

        return {
            "name": self.spec.metadata.name,
            "layers": list(self.layers),
            "per_run": limits(None),
            "tasks": {
                name: {"limits": limits(name), "overridable": task.budget.overridable}
                for name, task in self.spec.tasks.items()
            },
            "values": [
                self._describe(keys, node) for keys, node in self.root.leaves() if dotted(keys).startswith(prefix)
            ],
        }

    def _describe(self, keys: Keys, node: SpecNode) -> dict[str, Any]:
        return {
            "path": dotted(keys),
            "value": "(hidden)" if keys[:2] == ("models", "default_headers") else node.plain(),  # They carry keys.
            "from": node.where,
            "locked_by": [lock.source.layer.name for lock in self.locks if lock.covers(keys)],
            "bounds": [
                {end: show(size) for end, size in (("min", bound.low), ("max", bound.high)) if size is not None}
                | {"from": bound.path.source.where}
                for bound in self.bounds
                if bound.applies(keys)
            ],
        }


def _parse_overrides(overrides: Mapping[str, object]) -> dict[str, Any]:
    parsed, problems = {}, []
    for name, value in overrides.items():
        try:
            parsed[name] = getattr(Limits.parse(**{name: value}), name)
        except UsageError as error:
            problems.append(error.message)
    if problems:
        raise BoundViolation(f"invalid budget override: {len(problems)} error(s)", {"problems": problems})
    return parsed
