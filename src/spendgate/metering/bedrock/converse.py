"""Bedrock's Converse: the request. Nova takes the same body through InvokeModel."""

from typing import Any

from spendgate.metering import bodies
from spendgate.metering.anthropic.messages import LEAST_THINKING_TOKENS, TOOL_PROMPT_TOKENS, TOOLSET_TOKENS
from spendgate.metering.bedrock.common import BedrockCall
from spendgate.metering.bedrock.usage import ConverseParser
from spendgate.metering.bodies import Json, as_object, as_objects, as_text
from spendgate.metering.bounds.media import LONG_CACHE, SHORT_CACHE, PromptFindings
from spendgate.metering.bounds.work import PricedWork, Work, lowered_budget
from spendgate.metering.replies import ReplyParser

_CONFIG, _EXTRA = "inferenceConfig", "additionalModelRequestFields"
_LIMITS = (
    (_CONFIG, "maxTokens"),
    (_CONFIG, "max_new_tokens"),
    (_EXTRA, "max_tokens"),
    (_EXTRA, "max_completion_tokens"),
)
_THINKING = ("thinking", "reasoning_config")
# The model's maker reads `additionalModelRequestFields`, so any field may be there. These add no work of their own.
_PLAIN_EXTRAS = frozenset({
    *_THINKING, "reasoningConfig", "reasoning", "reasoning_effort", "output_config", "response_format", "verbosity",
    "anthropic_beta", "anthropic_version", "tool_choice", "parallel_tool_calls", "metadata", "cache_control",
    "top_k", "topK", "top_p", "temperature", "seed", "stop", "stop_sequences", "frequency_penalty", "presence_penalty",
    "max_tokens", "max_completion_tokens",
})  # fmt: skip
_CLIENT_TOOLS = ("bash_", "text_editor_", "computer_", "memory_", "browser_", "custom")
_TEXT_FORMATS = ("txt", "md", "csv", "html")


class ConverseCall(BedrockCall):
    TURNS = "messages"

    def _read(self, fields: Json) -> None:
        tier = bodies.word(bodies.setting(fields, "serviceTier"), "type")
        latency = bodies.word(bodies.setting(fields, "performanceConfig"), "latency")
        self._read_options(tier, latency, guardrail=bool(fields.get("guardrailConfig")))
        self._settings = {name: bodies.setting(fields, name) for name in (_CONFIG, _EXTRA)}
        limits = {place: bodies.whole_number(self._settings[place[0]], place[1]) for place in _LIMITS}
        self._limits = {place: limit for place, limit in limits.items() if limit}
        self._own_limit = max(self._limits.values(), default=None)
        self._read_extras(self._settings[_EXTRA])

        for tool in bodies.entries(as_object(fields.get("toolConfig")), "tools"):
            self.offers_tools |= "toolSpec" in tool
            if tool.keys() - {"toolSpec", "cachePoint"}:
                name = as_text(as_object(tool.get("systemTool")).get("name"))[:60]
                self._no_bound(f"the server-side tool {name!r}", feature="system_tool")
            self._scan(tool, self._found)
        if self.offers_tools or fields.get("outputConfig"):
            self._allowance += TOOL_PROMPT_TOKENS
        if "claude" not in self._listed_id:  # Others may write to their cache unasked.
            self._found.cache = max(self._found.cache, SHORT_CACHE)
        self._scan(fields.get("system"), self._found)

    def _read_extras(self, extras: Json) -> None:
        self._long_context = "context-1m" in str(extras.get("anthropic_beta"))
        self._counting = [as_object(extras.get(name)).get("type") for name in _THINKING]
        self._budgets = [n for n in _THINKING if bodies.whole_number(as_object(extras.get(n)), "budget_tokens", 0)]
        if self._budgets:
            self._minimum = LEAST_THINKING_TOKENS + 1
        if mark := extras.get("cache_control"):
            self._found.cache_mark(mark)
        if as_object(extras.get("output_config")).get("format") or extras.get("response_format"):
            self._allowance += TOOL_PROMPT_TOKENS
        for name in extras.keys() - _PLAIN_EXTRAS:
            if name == "tools" and all(_runs_in_client(tool) for tool in bodies.entries(extras, name)):
                self.offers_tools = True
                self._allowance += TOOLSET_TOKENS * len(extras[name] or ())
            elif not _adds_no_work(name, as_object(extras[name])):
                self._no_bound(f"`{name[:60]}` in `{_EXTRA}`", feature="model_fields")

    def _scan(self, turns: Any, found: PromptFindings) -> None:
        for block in as_objects(turns):
            for kind, value in block.items():
                if kind == "content":
                    self._scan(value, found)
                elif kind in ("toolResult", "guardContent"):
                    self._scan(as_object(value), found)
                elif kind == "cachePoint":
                    found.cache_mark(value)
                elif kind in ("image", "document", "video", "audio"):
                    self._scan_file(kind, as_object(value), found)
                elif kind in ("toolAddition", "searchResult"):
                    found.extra_tokens += TOOL_PROMPT_TOKENS + len(bodies.encode(value))

    def _scan_file(self, kind: str, file: Json, found: PromptFindings) -> None:
        source = as_object(file.get("source"))
        data = as_text(source.get("bytes"))
        found.changeable |= "s3Location" in source
        if kind == "image":
            found.image(self._traits.name, data)
        elif kind == "document" and "s3Location" not in source and (not data or file.get("format") in _TEXT_FORMATS):
            # With citations on, the provider numbers every sentence.
            found.extra_tokens += TOOL_PROMPT_TOKENS + (len(bodies.encode(source)) if file.get("citations") else 0)
        else:
            found.file("a document, audio or video", data)
            found.audio |= kind != "document"

    def _worst_work(self, input_tokens: int) -> list[PricedWork]:
        return [self._priced_work(self.model, self._tariff, Work(input_tokens, 0, 0, 1))]

    def _count(self) -> tuple[str, Json] | None:
        if "outputConfig" in self._fields or "claude" not in self._listed_id:
            return None  # CountTokens cannot see an output format, and counts only for Claude.
        return self._count_path(), {"input": {"converse": self._only(("messages", "system", "toolConfig", _EXTRA))}}

    def _edits(self, limit: int | None) -> Json:
        if limit is None:
            return {}
        edits: Json = {}
        for (name, key), own_limit in (self._limits or {_LIMITS[0]: limit}).items():
            edits.setdefault(name, dict(self._settings[name]))[key] = min(own_limit, limit)
        # With interleaved thinking a budget may be above the request's own limit; that is left as it is.
        for name in self._budgets if limit != self._own_limit else ():
            extras = edits.setdefault(_EXTRA, dict(self._settings[_EXTRA]))
            budget = lowered_budget(extras[name]["budget_tokens"], limit, LEAST_THINKING_TOKENS)
            extras[name] = extras[name] | {"budget_tokens": budget}
        return edits

    def _parser(self) -> ReplyParser:
        return ConverseParser(caches_long=self._found.cache == LONG_CACHE)


def _runs_in_client(tool: Json) -> bool:
    return (as_text(tool.get("type")) or "custom").startswith(_CLIENT_TOOLS)


def _adds_no_work(name: str, setting: Json) -> bool:
    if name == "context_management":  # Clearing old turns is free; compacting them is another pass.
        return all(as_text(edit.get("type")).startswith("clear_") for edit in as_objects(setting.get("edits")))
    return name == _CONFIG and setting.keys() <= _PLAIN_EXTRAS - {"max_tokens", "max_completion_tokens"}
