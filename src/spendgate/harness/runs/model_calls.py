"""A run's model calls, each between its hooks and within its budget."""

from spendgate.budgets.admission import Demand
from spendgate.budgets.amounts import Limit
from spendgate.errors import BudgetExceeded, ModelRefusal, SpecError
from spendgate.gate.budget import Hold
from spendgate.harness.hooks.events import HookAnswer, ModelRequestEvent, ModelResponseEvent, Retry
from spendgate.harness.hooks.middleware import blocked, interruption
from spendgate.harness.models.base import Backend
from spendgate.harness.runs import accounts
from spendgate.harness.runs.active import BUDGET, ActiveRun
from spendgate.harness.values import ModelRequest, ModelResponse
from spendgate.metering.models import UNLISTED_OUTPUT_TOKENS


async def generate(ctx: ActiveRun, request: ModelRequest, backend: Backend | None) -> ModelResponse:
    if not (backend := backend or ctx.app.backend):
        raise SpecError("ctx.generate needs a provider; set models.provider")
    response, objections = await _call_model(ctx, request, backend)
    if objections and isinstance(objections[0], Retry):
        response, objections = await _call_model(ctx, request, backend)
        if objections and isinstance(objections[0], Retry):
            raise blocked("model.after", "retry_exhausted", objections[0].reason)
    if objections:
        raise interruption("model.after", objections[0])
    return response


async def _call_model(
    ctx: ActiveRun, request: ModelRequest, backend: Backend
) -> tuple[ModelResponse, list[HookAnswer]]:
    ctx.check_deadline()
    request = _resolve(ctx, request)
    has_middleware = bool(ctx.app.chains["model.before"])
    if has_middleware:  # It may change the request, so the hold comes after it. A spent budget never gets that far.
        if refusal := accounts.shortfall(ctx.budget, accounts.ONE_MODEL_CALL):
            raise ctx.stop(refusal, "model.before")
        asked, request = request, (await ctx.insist("model.before", ModelRequestEvent(request))).request
        rerouted = request.alias != asked.alias and request.model == asked.model
        request = _resolve(ctx, request.replace(model=None) if rerouted else request)
    causes: list[BudgetExceeded] = []

    def on_hold(hold: Hold, demand: Demand) -> None:
        held = {"held_usd": hold.amount.nano_usd / 1e9, "held_tokens": hold.amount.tokens, "max_output": hold.limit}
        ctx.log("note", BUDGET, "model.before", "continue", "worst case held", None, held)
        if not has_middleware:
            ctx.log("hook", "harness", "model.before", "continue")
        causes.clear()  # Of an earlier try.
        if hold.worst.lowered_to is not None:
            causes.append(accounts.lowering_cause(ctx.budget, hold, demand))
        elif request.max_tokens is None and _is_our_own_limit(ctx, hold):
            causes.append(accounts.cut_short(Limit.USD in hold.capped, hold.worst.step, hold.limit))

    try:
        response, entry = await backend.complete(request, ctx, on_hold)
    except BudgetExceeded as error:
        raise ctx.stop(error, "model.before") from None
    response = ctx.note_usage(entry, response)
    event, objections = await ctx.fire("model.after", ModelResponseEvent(request, response))
    if causes and (entry.cut or response.finish_reason == "length"):
        ctx.cut = causes[-1]
    if refusal := accounts.overrun(ctx.run) or ctx.cut:
        raise ctx.stop(refusal, "model.after")
    if response.finish_reason in ("refusal", "content_filter"):
        raise ModelRefusal("the model declined to answer", {"hook": "model.after", "code": "model_refusal"})
    return event.response, objections


def _is_our_own_limit(ctx: ActiveRun, hold: Hold) -> bool:
    """For a model whose longest reply is unknown, the gate writes a limit into a request that has none."""
    model = hold.worst.lines[0].model
    return hold.enforced_limit == UNLISTED_OUTPUT_TOKENS and ctx.app.meter.prices.max_output(model) is None


def _resolve(ctx: ActiveRun, request: ModelRequest) -> ModelRequest:
    alias = request.alias or (None if request.model else ctx.task.spec.model or ctx.app.default_alias)
    model = request.model or ctx.app.model_for(alias)
    if not ctx.budget.allows(model or ""):
        raise blocked("model.before", "model_not_allowed", f"{alias or model!r} is not in models.allowed_aliases")
    return request.replace(alias=alias, model=model)
