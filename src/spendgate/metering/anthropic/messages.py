"""Anthropic Messages: the request."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from spendgate.budgets.value import replace
from spendgate.errors import BadRequest
from spendgate.metering import bodies
from spendgate.metering.anthropic.usage import GEO_PERCENT, MessagesParser
from spendgate.metering.bodies import Json, as_object, as_objects, as_text, decode, encode
from spendgate.metering.bounds.media import LONG_CACHE, SHORT_CACHE, PromptFindings
from spendgate.metering.bounds.work import (
    COMPACTION_PROMPT_TOKENS,
    SEARCH_RESULT_TOKENS,
    PricedWork,
    ServerTool,
    Work,
    allowed_uses,
    lowered_budget,
    tool_loop,
)
from spendgate.metering.call import MeteredCall
from spendgate.metering.models import UNLISTED_OUTPUT_TOKENS, traits
from spendgate.metering.pricing.book import MAX_OUTPUT_TOKENS
from spendgate.metering.pricing.tariffs import STANDARD
from spendgate.metering.replies import ReplyParser

TOOL_PROMPT_TOKENS = 1000
BUILT_IN_TOOL_TOKENS = 2500
TOOLSET_TOKENS = 8000
LEAST_THINKING_TOKENS = 1024
SERVER_LOOP_PASSES = 10  # After this many, the provider pauses the turn.
DEFAULT_COMPACTION_TRIGGER = 150_000
MAX_FALLBACKS = 3
# `fallbacks: "default"` makes at most one more attempt, on a model that the server picks. No candidate is dearer.
DEAREST_FALLBACK = "claude-fable-5"
MAX_SERVER_TOOLS = 16

_CLIENT_TOOL = re.compile(r"(bash|text_editor|computer|memory|computer_toolset|browser_toolset)_\d+")
_RARE_FIELDS = frozenset({
    "speed", "inference_geo", "fallbacks", "cache_control", "thread", "mcp_servers", "container", "resumption",
    "compaction", "context_management",
})  # fmt: skip
_COUNTED_FIELDS = ("model", "messages", "system", "tools", "tool_choice", "thinking", "output_config", "output_format")


class _Advisor(NamedTuple):
    model: str
    tool: ServerTool


class MessagesCall(MeteredCall):
    TURNS = "messages"

    _geo = ""
    _fallbacks: Sequence[Json] = ()
    _summary_prompt = 0  # Tokens of a hidden prompt that no count includes.
    _least_passes = 1
    _server_picks_fallback = False
    _compacts_above: int | None = None

    def _read(self, fields: Json) -> None:
        self.streamed = bodies.flag(fields, "stream")
        self._long_context |= "context-1m" in self._request.headers.get("anthropic-beta", "")
        self._max_tokens = self._own_limit = bodies.whole_number(fields, "max_tokens", 0)
        self._thinking = bodies.setting(fields, "thinking")
        if self._thinking and bodies.whole_number(self._thinking, "budget_tokens", 0):
            self._minimum = LEAST_THINKING_TOKENS + 1
        self._counting = [], self._thinking.get("type")
        if not _RARE_FIELDS.isdisjoint(fields):
            self._read_rare_fields(fields)
        self._read_tools(bodies.entries(fields, "tools"))
        if self.offers_tools or self._tools or as_object(fields.get("output_config")).get("format"):
            self._allowance += TOOL_PROMPT_TOKENS
        self._scan(fields.get("system"), self._found)

    def _read_rare_fields(self, fields: Json) -> None:
        """Read the fields in `_RARE_FIELDS`."""
        self._variant = _speed(fields)
        if self._variant != STANDARD:
            self._priced(self.model, self._variant)
        self._geo = bodies.word(fields, "inference_geo")
        self._fallbacks = self._read_fallbacks(fields)
        for fallback in self._fallbacks:
            limit = bodies.whole_number(fallback, "max_tokens", 0) or 0
            self._own_limit = None if self._own_limit is None else max(self._own_limit, limit)
            if bodies.whole_number(bodies.setting(fallback, "thinking"), "budget_tokens", 0):
                self._minimum = LEAST_THINKING_TOKENS + 1

        if mark := fields.get("cache_control"):
            self._found.cache_mark(mark)
        if thread := bodies.setting(fields, "thread"):
            self._stores, self._continues = True, bodies.word(thread, "previous_message_id")
            self._found.cache = max(self._found.cache, SHORT_CACHE)
        for name in ("mcp_servers", "container", "resumption"):
            if fields.get(name) and as_object(fields[name]).get("type") != "disabled":
                self._no_bound(f"`{name}`", feature="code_execution" if name == "container" else name)
        if fields.get("compaction"):
            self._summary_prompt = COMPACTION_PROMPT_TOKENS
        edits = bodies.entries(bodies.setting(fields, "context_management"), "edits")
        for edit in edits:
            if bodies.word(edit, "type").startswith("compact"):
                trigger = bodies.whole_number(bodies.setting(edit, "trigger"), "value", 0)
                trigger = DEFAULT_COMPACTION_TRIGGER if trigger is None else trigger
                self._compacts_above = trigger if self._compacts_above is None else min(trigger, self._compacts_above)
        self._counting = edits, self._thinking.get("type")

    def _read_fallbacks(self, fields: Json) -> list[Json]:
        if type(fields.get("fallbacks")) is str:
            self._server_picks_fallback = (
                fields["fallbacks"] == "default"
                and self._variant == STANDARD
                and not self._tariff_of(DEAREST_FALLBACK).unpriced
            )
            if not self._server_picks_fallback:
                self._no_bound("`fallbacks` that the server picks", "List the fallback models", "fallbacks")
            return []
        fallbacks = [bodies.shallow(fallback) for fallback in bodies.entries(fields, "fallbacks")]
        if len(fallbacks) > MAX_FALLBACKS or not all(bodies.word(fallback, "model") for fallback in fallbacks):
            raise BadRequest(f"`fallbacks` must list at most {MAX_FALLBACKS} entries, each with a `model`")
        return fallbacks

    def _read_tools(self, tools: list[Json]) -> None:
        self._deferred = {as_text(tool.get("name")): len(encode(tool)) for tool in tools if tool.get("defer_loading")}
        self._limited: dict[int, ServerTool] = {}  # By place in `tools`.
        self._advisors: list[_Advisor] = []
        for at, tool in enumerate(tools):
            if mark := tool.get("cache_control") or tool.get("caching"):
                self._found.cache_mark(mark)
            kind = bodies.word(tool, "type")
            if kind in ("", "custom"):
                self.offers_tools = True
                continue
            self._allowance += TOOLSET_TOKENS if "toolset" in kind else BUILT_IN_TOOL_TOKENS
            if _CLIENT_TOOL.fullmatch(kind):
                self.offers_tools = True
            elif kind.startswith("tool_search_tool"):  # It has no `max_uses`, and can load every deferred tool.
                self._tools.append(ServerTool(1, sum(self._deferred.values())))
                self._least_passes = SERVER_LOOP_PASSES
            elif server_tool := self._server_tool(kind, tool):
                self._tools.append(server_tool)
                self._limited[at] = server_tool
            if len(self._tools) > MAX_SERVER_TOOLS:
                raise BadRequest(f"`tools` may hold at most {MAX_SERVER_TOOLS} server-side tools")
        if self._limited:
            bodies.shallow({"tools": tools})

    def _server_tool(self, kind: str, tool: Json) -> ServerTool | None:
        uses = allowed_uses(bodies.whole_number(tool, "max_uses"))
        if kind.startswith(("web_search_", "web_fetch_")) and not kind.endswith(("_20250305", "_20250910")):
            self._least_passes = SERVER_LOOP_PASSES  # Later versions filter their results in passes of their own.
        if kind.startswith("web_search_"):
            return ServerTool(uses, SEARCH_RESULT_TOKENS, self._tariff.search_nano)
        if kind.startswith("web_fetch_") and (window := self._window()):
            return ServerTool(uses, window)  # `max_content_tokens` does not apply to a PDF.
        if kind.startswith("advisor_") and (model := bodies.word(tool, "model")):
            longest = bodies.whole_number(tool, "max_tokens") or UNLISTED_OUTPUT_TOKENS
            self._advisors.append(_Advisor(model, ServerTool(uses, min(longest, MAX_OUTPUT_TOKENS))))
            return self._advisors[-1].tool
        self._no_bound(f"the server-side tool {kind!r}", "Leave it out or run it in the client", kind)
        return None

    def _scan(self, turns: Any, found: PromptFindings) -> None:
        for node in as_objects(turns):
            if mark := node.get("cache_control"):
                found.cache_mark(mark)
            if source := node.get("source"):
                self._scan_source(node.get("type"), as_object(source), found)
            kind = node.get("type")
            if kind in ("text", "tool_use", "thinking"):
                continue
            if kind == "tool_reference":
                found.extra_tokens += self._deferred.get(as_text(node.get("tool_name") or node.get("name")), 0)
            elif kind == "tool_addition":
                self._scan_addition(as_object(node.get("tool")), found)
            elif kind == "search_result":  # With citations on, the provider numbers every block of it.
                found.extra_tokens += TOOL_PROMPT_TOKENS
            elif kind == "container_upload":
                found.file("an uploaded file")
            if type(content := node.get("content") or node.get("tool_references")) in (list, dict):
                self._scan(content, found)

    def _scan_source(self, kind: object, source: Json, found: PromptFindings) -> None:
        form = source.get("type")
        data = as_text(source.get("data")) if form == "base64" else ""
        found.changeable |= form == "url"
        if kind == "image":
            found.image(self._traits.name, data)
        elif form == "content":
            self._scan(source.get("content"), found)
        elif source and form != "text":
            found.file("a PDF or file", data)
        if kind == "document" and form in ("text", "content"):
            # With citations on, the provider numbers every sentence.
            found.extra_tokens += TOOL_PROMPT_TOKENS + len(as_text(source.get("data")))

    def _scan_addition(self, tool: Json, found: PromptFindings) -> None:
        """A tool that joins in mid-conversation, by name or with its definition."""
        self.offers_tools = True
        found.extra_tokens += TOOL_PROMPT_TOKENS + self._deferred.get(as_text(tool.get("name")), 0)
        kind = as_text(as_object(tool.get("definition")).get("type"))
        if _CLIENT_TOOL.fullmatch(kind):
            found.extra_tokens += TOOLSET_TOKENS
        elif kind not in ("", "custom"):
            self._no_bound("a server-side tool that a message adds", "Declare it in `tools`", kind)

    def _worst_work(self, input_tokens: int) -> list[PricedWork]:
        work = tool_loop(input_tokens + self._summary_prompt, self._tools, self._least_passes)
        worst = [self._priced_work(self.model, self._tariff, work)]
        speeds = [self._variant]
        # A count holds for one tokenizer, and another can make a third more of the same text.
        foreign_tokens = max(input_tokens, min(self._prompt.visible_tokens, 2 * input_tokens))
        fallbacks = [{"model": DEAREST_FALLBACK}] if self._server_picks_fallback else self._fallbacks
        for earlier, fallback in enumerate(fallbacks, 1):
            # An attempt that stops half way is billed, and the next one reads what it wrote.
            again = tool_loop(foreign_tokens, self._tools, self._least_passes)
            again = replace(again, input_per_limit=again.input_per_limit + earlier * again.output_per_limit**2)
            speeds.append(_speed(fallback) if fallback.get("speed") else self._variant)
            worst.append(self._other_models_work(fallback["model"], again, speeds[-1]))
        if self._compacts_above is not None:
            worst += [
                self._compaction(attempt, speed)
                for attempt, speed in zip(worst, speeds, strict=True)
                if attempt.work.input + attempt.work.input_per_limit * self._requested > self._compacts_above
            ]
        context_tokens = foreign_tokens + sum(tool.uses * tool.result_tokens for tool in self._tools)
        for model, tool in self._advisors:
            advice = Work(context_tokens + TOOL_PROMPT_TOKENS, work.output_per_limit, tool.result_tokens)
            worst.append(self._other_models_work(model, advice.times(tool.uses * (1 + len(fallbacks))), STANDARD))
        return worst

    def _other_models_work(self, model: str, work: Work, speed: str) -> PricedWork:
        return self._priced_work(model, self._priced(model, speed), work, speed)

    def _hold_percent(self, model: str) -> int:
        # Where the request names no region, the workspace may.
        may_move = self._geo == "us" or (self._geo != "global" and not self._request.quirks.region_in_address)
        regional = (self._traits if model == self.model else traits(model)).regional
        return max(super()._hold_percent(model), GEO_PERCENT if may_move and regional else 100)

    def _count(self) -> tuple[str, Json] | None:
        if self._continues:
            return None  # The counting endpoint cannot see a thread.
        return f"{self._request.path}/count_tokens", self._only(_COUNTED_FIELDS)

    def _edits(self, limit: int | None) -> Json:
        if limit is None:
            return {}
        own = {"max_tokens": limit if self._max_tokens is None else self._max_tokens, "thinking": self._thinking}
        edits = _lowered(own, limit)
        if self._fallbacks:
            edits["fallbacks"] = [fallback | _lowered(fallback, limit) for fallback in self._fallbacks]
        if self._limited:
            edits["tools"] = tools = decode(self._fields["tools"])
            for at, tool in self._limited.items():
                tools[at]["max_uses"] = tool.uses
                if tools[at]["type"].startswith("advisor_"):
                    tools[at]["max_tokens"] = tool.result_tokens
        return edits

    def _parser(self) -> ReplyParser:
        return MessagesParser(self.model, self._geo, caches_long=self._found.cache == LONG_CACHE)


def _speed(fields: Json) -> str:
    speed = bodies.word(fields, "speed")
    return STANDARD if speed == "standard" else speed


def _lowered(attempt: Json, limit: int) -> Json:
    """The limits of the request, or of one of its fallbacks, that must change to keep within `limit`."""
    edits: Json = {}
    own_limit = attempt.get("max_tokens")
    if own_limit is not None:
        edits["max_tokens"] = min(own_limit, limit)
    thinking = attempt.get("thinking") or {}
    # With interleaved thinking a budget may be above the request's own limit; that is left as it is.
    if thinking.get("budget_tokens") and (own_limit is None or limit < own_limit):
        budget = lowered_budget(thinking["budget_tokens"], limit, LEAST_THINKING_TOKENS)
        edits["thinking"] = thinking | {"budget_tokens": budget}
    return edits
