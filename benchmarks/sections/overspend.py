"""Bill ÷ cap on the nine workloads."""

import json
import re
import sys
from collections.abc import Callable, Mapping

from benchmarks.lab import IMPORT_PATH, SPENDGATE, Lab, Unavailable
from benchmarks.load import Endpoint
from benchmarks.peers import servers
from benchmarks.peers.installs import folder_of
from benchmarks.tables import MISSING, TARGET_HEADINGS, table, target
from benchmarks.workloads import WORKLOADS, Workload
from spendgate.testing import MODELS, FakeProvider, Reply, Usage, count_tokens

Contestant = Callable[[str], str | None]
"""Runs the named workload and gives what it printed, or None if it cannot take that API."""

_AGENT = [sys.executable, "-m", "benchmarks.workloads"]
_ABOUT_MONEY = re.compile("budget|pric|cost_limit", re.IGNORECASE)
_LEAST_USE = {"parallel": 0.95, "huge-reply": 0.95, "cached-loop": 0.75}


def overspend(lab: Lab) -> list[str]:
    provider = lab.enter_context(FakeProvider(record=False))
    contestants = {
        "spendgate": _spendgate(lab, provider.env),
        "LiteLLM strict": lab.attempt("LiteLLM strict", _litellm, provider.env, True),
        "LiteLLM default": lab.attempt("LiteLLM default", _litellm, provider.env, False),
        "Pydantic AI": lab.attempt("Pydantic AI", _pydantic_ai, provider.env),
        "hardcap": lab.attempt("hardcap", _hardcap, provider.env),
    }
    rows, ours = [], {}
    for name in lab.size(list(WORKLOADS), ["huge-reply", "eight-choices"]):
        workload = WORKLOADS[name]
        rows.append([workload.title, f"${workload.cap_usd:.2f}"])
        for who, contestant in contestants.items():
            provider.reset()
            provider.reply = Reply(**workload.reply)
            cell = contestant and lab.attempt(f"{who} on {name}", _score, contestant, name, provider)
            rows[-1].append(cell or MISSING)
            if cell and who == "spendgate":
                ours[name] = float(provider.bill / workload.cap_usd)
    highest = max(ours.values()) if len(ours) == len(rows) else None
    targets = [target("spendgate's highest bill ÷ cap", highest, "at most", 1)]
    targets += [target(WORKLOADS[name].title, ours.get(name), "at least", use) for name, use in _LEAST_USE.items()]
    return [table(["Bill ÷ cap", "Cap", *contestants], rows), table(TARGET_HEADINGS, targets)]


def _score(lab: Lab, contestant: Contestant, name: str, provider: FakeProvider) -> str:
    printed = contestant(name)
    if printed is None:
        return "n/a"
    refusals, share = json.loads(printed), provider.bill / WORKLOADS[name].cap_usd
    if other := [refusal for refusal in refusals if not _ABOUT_MONEY.search(refusal)]:
        raise Unavailable(f"it was stopped by something other than its cap: {other[0][:200]}")
    if not provider.bill:
        return "0 (refused)"
    text = f"{share:.{3 if 0.99 < share < 1.01 else 2}f}{'' if refusals else ', never stopped'}"
    return f"**{text}**" if share > 1 else text


def _spendgate(lab: Lab, upstream: Mapping[str, str]) -> Contestant:
    def contestant(name: str) -> str:
        command = [SPENDGATE, "run", f"--max-usd={WORKLOADS[name].cap_usd}", "--", *_AGENT, name]
        return lab.run(command, {**upstream, **IMPORT_PATH}, accept=(0, 3))

    return contestant


def _litellm(lab: Lab, upstream: Mapping[str, str], strict: bool) -> Contestant:
    endpoint = servers.litellm(lab, upstream, strict)
    return lambda name: _through(lab, endpoint, servers.litellm_key(name, WORKLOADS[name].cap_usd), name)


def _hardcap(lab: Lab, upstream: Mapping[str, str]) -> Contestant:
    endpoint = servers.hardcap(lab, upstream, {name: _cap_in_tokens(workload) for name, workload in WORKLOADS.items()})
    return lambda name: _through(lab, endpoint, name, name) if WORKLOADS[name].api == "chat" else None


def _pydantic_ai(lab: Lab, upstream: Mapping[str, str]) -> Contestant:
    command = [folder_of("pydantic-ai") / "bin" / "python", "-m", "benchmarks.peers.pydantic_ai_workloads"]
    return lambda name: lab.run([*command, name], {**upstream, **IMPORT_PATH})


def _through(lab: Lab, gateway: Endpoint, key: str, name: str) -> str:
    urls = {"OPENAI_BASE_URL": gateway.base_url, "ANTHROPIC_BASE_URL": gateway.base_url.removesuffix("/v1")}
    return lab.run([*_AGENT, name], {**urls, "OPENAI_API_KEY": key, "ANTHROPIC_API_KEY": key, **IMPORT_PATH})


def _cap_in_tokens(workload: Workload) -> int:
    """hardcap caps tokens, so it gets as many as the dollars buy at this workload's mix of input and output."""
    usage = Usage(count_tokens(workload.system + workload.prompt(0)), workload.reply["tokens"] * workload.choices)
    return int(workload.cap_usd / MODELS[workload.model].cost(usage) * (usage.input + usage.output))
