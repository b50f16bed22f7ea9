"""Middleware in its order, and what a chain of it decides."""

import asyncio
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from spendgate.budgets.amounts import Limits
from spendgate.errors import RunBlocked, RunEscalated, RunInterrupted, UnreachableHook
from spendgate.harness.hooks.events import (
    HOOKS,
    NEVER_FIRED,
    STRENGTH,
    Block,
    Continue,
    Escalate,
    HookAnswer,
    Retry,
    Suspend,
)
from spendgate.harness.hooks.plugins import BANDS, Registry
from spendgate.harness.spec.effective import EffectiveSpec
from spendgate.harness.spec.schema import MiddlewareItem
from spendgate.harness.threads import call_app

_REVERSED = ("model.after", "tool.after", "run.error", "run.end")  # In reverse, so the baseline runs last.
CONTINUE = Continue()


class InstalledMiddleware(NamedTuple):
    source: str
    band: str
    function: Callable[..., Any]
    fails_closed: bool = True
    timeout_seconds: float | None = None

    async def ask(self, event: Any, envelope: Any) -> tuple[HookAnswer, Block | None]:
        """Its answer, and its failure if it had one. An exception's text could quote a prompt, so it is dropped."""
        try:
            if self.timeout_seconds is not None:
                answer = await asyncio.wait_for(call_app(self.function, event, envelope), self.timeout_seconds)
            elif (answer := self.function(event, envelope)) is not None and inspect.isawaitable(answer):
                answer = await answer
            if answer is None:
                return CONTINUE, None
            if type(answer) not in STRENGTH or type(getattr(answer, "modified", None) or event) is not type(event):
                raise TypeError
            return answer, None
        except TimeoutError:
            failure = Block(f"middleware {self.source} timed out", "middleware_timeout")
        except Exception as error:
            failure = Block(f"middleware {self.source} raised {type(error).__name__}", "middleware_error")
        return failure if self.fails_closed else CONTINUE, failure


Chains = dict[str, tuple[InstalledMiddleware, ...]]


def install(spec: EffectiveSpec, registry: Registry) -> Chains:
    """The middleware of every hook, in the order that it runs."""
    items = [
        found for index, item in enumerate(spec.spec.middleware) if (found := _install(spec, registry, index, item))
    ]
    items.sort(key=lambda found: BANDS.index(found[0].band))
    return {
        hook: tuple(installed for installed, hooks in items[:: -1 if hook in _REVERSED else 1] if hook in hooks)
        for hook in HOOKS
    }


def _install(
    spec: EffectiveSpec, registry: Registry, index: int, item: MiddlewareItem
) -> tuple[InstalledMiddleware, frozenset[str]] | None:
    root, at = spec.root, ("middleware", index)
    declared = registry.find("middleware", item.use, root, (*at, "use"))
    node = root.value["middleware"].value[f"[{item.id}]"]
    # The band that a profile gave it wins, so that an app cannot demote a baseline's middleware.
    given = spec.given_middleware.get(f"[{item.id}]")
    band = given and (given.plain().get("band") or declared.band or "baseline")
    if band != "baseline":
        band = item.band or declared.band or "app"
    fail_mode = item.fail_mode or declared.fail_mode
    if band == "baseline":
        for keys, leaf in node.leaves():
            fixed = given and given.get(*keys)
            if not fixed or fixed.plain() != leaf.plain():
                raise root.error((*at, *keys), "only a profile can add or change middleware in the baseline band")
        if fail_mode != "closed":
            raise root.error(
                at, "a baseline's middleware must fail closed; set `fail_mode: closed` or `band: platform`"
            )
    hooks = declared.hooks if item.hooks is None else frozenset(item.hooks)
    if wider := hooks - declared.hooks:
        raise root.error(
            (*at, "hooks"), f"{item.use} does not run at {min(wider)}; this list can only narrow its hooks"
        )
    if not item.enabled:
        return None
    if never := hooks.intersection(NEVER_FIRED):
        raise root.error(at, f"spendgate never fires {min(never)}; list the other hooks under `hooks`", UnreachableHook)
    timeout = declared.timeout if item.timeout is None else item.timeout
    seconds = None if timeout is None else timeout.total_seconds()
    return InstalledMiddleware(item.id, band, declared.build(item, root, at), fail_mode == "closed", seconds), hooks


def check_reach(who: str, reaches: Iterable[str], limits: Iterable[Limits], chains: Chains) -> None:
    """Refuse a runner or adapter that would leave a limit or a baseline's middleware unchecked."""
    needed = {hook for hook, chain in chains.items() if any(installed.band == "baseline" for installed in chain)}
    for each in limits:
        if (each.max_usd, each.max_tokens, each.max_model_calls) != (None, None, None):
            needed |= {"model.before", "model.after"}
        if each.max_tool_calls is not None:
            needed.add("tool.before")
    if missing := sorted(needed.difference(reaches)):
        raise UnreachableHook(
            f"{who} can't reach {', '.join(missing)}, which the baseline needs (RULES R4)", {"hooks": missing}
        )


def interruption(hook: str, answer: HookAnswer) -> RunInterrupted:
    """What an objection means where the run can neither wait nor try again."""
    if isinstance(answer, Escalate | Suspend):
        to = answer.to if isinstance(answer, Escalate) else answer.approver_role
        return RunEscalated(answer.reason, {"hook": hook, "code": "escalated"} | ({"to": to} if to else {}))
    assert isinstance(answer, Block | Retry)
    return blocked(hook, answer.code if isinstance(answer, Block) else "retry_not_supported", answer.reason)


def blocked(hook: str, code: str, message: str) -> RunBlocked:
    return RunBlocked(message, {"hook": hook, "code": code})
