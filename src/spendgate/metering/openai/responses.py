"""OpenAI Responses."""

from spendgate.budgets.value import replace
from spendgate.metering import bodies
from spendgate.metering.bodies import Json, as_object, as_objects, as_text
from spendgate.metering.bounds.media import PromptFindings
from spendgate.metering.bounds.work import (
    COMPACTION_PROMPT_TOKENS,
    SEARCH_RESULT_TOKENS,
    PricedWork,
    ServerTool,
    Work,
    allowed_uses,
    tool_loop,
)
from spendgate.metering.openai.common import PREVIEW_SEARCH_NANO, OpenAICall, OpenAIParser
from spendgate.metering.pricing.book import MAX_OUTPUT_TOKENS
from spendgate.metering.pricing.tariffs import TokenUsage
from spendgate.metering.replies import ReplyParser, highest, markers, text_after, tokens

LEAST_OUTPUT_TOKENS = 16
LEAST_COMPACTION_TOKENS = 20_000  # OpenAI rejects a lower limit on a request with a `compaction_trigger`.
TOOL_PROMPT_TOKENS = 250
BUILT_IN_TOOL_PROMPT_TOKENS = 5000
# Margins: OpenAI documents no bound on the work that pro mode adds.
PRO_MODE_READS = 4
PRO_MODE_DRAFTS = 6
PRO_MODE_PROMPT_TOKENS = 2000
UNLIMITED_TOOL_USES = 4  # A margin, for a host that does not take `max_tool_calls`.
FILE_CHUNK_TOKENS = 4096
MOST_FILE_RESULTS = 50

_CLIENT_TOOLS = ("local_shell", "apply_patch", "computer", "computer_use_preview")
_CLIENT_CALLS = (
    "function_call",
    "custom_tool_call",
    "computer_call",
    "local_shell_call",
    "shell_call",
    "apply_patch_call",
)
_COUNTED_FIELDS = (
    *("model", "input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "text", "reasoning"),
    *("previous_response_id", "conversation", "personality", "access_programs", "truncation"),
)
_IN_CLIENT = "Leave it out or run it in the client"
_REJECTIONS = ("rate_limit_exceeded", "insufficient_quota", "context_length_exceeded", "server_is_overloaded")


class ResponsesCall(OpenAICall):
    TURNS = "input"

    _minimum = LEAST_OUTPUT_TOKENS
    _compacts_above: int | None = None
    _only_compacts = False  # The reply is a summary of the conversation.
    _pro_mode = False
    search_nano = 0

    def _read(self, fields: Json) -> None:
        self._read_common(fields)
        self._read_tier(fields)
        self._own_limit = bodies.whole_number(fields, "max_output_tokens")
        self._own_uses = bodies.whole_number(fields, "max_tool_calls", 0)
        self._continues = bodies.word(fields, "previous_response_id")
        self._stores = fields.get("store") is not False
        if fields.get("conversation"):
            self._found.unseen, self._found.changeable = "a stored conversation", True

        reasoning = bodies.setting(fields, "reasoning")
        self._read_reasoning(reasoning)
        self._counting = reasoning.get("context"), fields.get("image"), fields.get("truncation")
        multi_agent = fields.get("multi_agent")
        unseen_reply = bodies.flag(fields, "background") and not self.streamed  # Its usage never passes us.
        for feature, what, used, remedy in (
            ("background", "`background`", unseen_reply, "Wait for the reply or stream it"),
            ("prompt", "a stored `prompt`, which can bring tools,", fields.get("prompt"), "Send it as `instructions`"),
            (
                "multi_agent",
                "`multi_agent`",
                multi_agent and as_object(multi_agent).get("enabled") is not False,
                _IN_CLIENT,
            ),
        ):
            if used:
                self._no_bound(what, remedy, feature)
        for edit in bodies.entries(fields, "context_management"):
            threshold = bodies.whole_number(edit, "compact_threshold", 0) or 0
            self._compacts_above = threshold if self._compacts_above is None else min(threshold, self._compacts_above)

        tools = list(bodies.entries(fields, "tools"))
        items = as_objects(fields.get("input"))
        for item in items:
            if item.get("type") == "configuration_update":
                tools += self._read_update(item)
            elif "tools" in item and item.get("type") != "mcp_list_tools":  # Codex declares its tools among the input.
                tools += as_objects(item["tools"])
        if items and items[-1].get("type") == "compaction_trigger":  # Only there does it have an effect.
            self._only_compacts = True
        if tools or fields.get("text"):
            self._allowance += TOOL_PROMPT_TOKENS
        self._read_tools(tools)
        if self._only_compacts:
            self._minimum = LEAST_COMPACTION_TOKENS
            self._tools = []

    def _read_reasoning(self, reasoning: Json) -> None:
        self._pro_mode |= bodies.word(reasoning, "mode") not in ("", "standard")
        if any(as_object(reasoning.get("experimental")).values()):
            self._no_bound("`reasoning.experimental`", feature="reasoning.experimental")

    def _read_update(self, update: Json) -> list[Json]:
        """Read a change of settings in mid-conversation, and return the tools that it defines."""
        self._read_reasoning(bodies.setting(update, "reasoning"))
        self._allowance += TOOL_PROMPT_TOKENS
        changes = bodies.setting(update, "tools")
        added = [*bodies.entries(changes, "add"), *bodies.entries(changes, "replace")]
        self.offers_tools |= bool(added)
        # A reference switches on a tool that is defined elsewhere in the request.
        tools = [as_object(entry.get("definition")) or entry for entry in added if "reference" not in entry]
        if self._stores and not all(map(_runs_in_client, tools)):
            what = "a server-side tool that `configuration_update` adds to a stored conversation"
            self._no_bound(what, "Declare it in `tools`", "configuration_update")
        return tools

    def _read_tools(self, tools: list[Json]) -> None:
        for tool in tools:
            kind = bodies.word(tool, "type")
            if kind == "namespace":
                self._read_tools(as_objects(tool.get("tools")))
            elif kind in ("function", "custom"):
                self.offers_tools = True
            else:
                self._allowance += BUILT_IN_TOOL_PROMPT_TOKENS
                self._read_built_in(kind, tool)
            # Once loaded, it is larger than the request that it was deferred in.
            self._found.changeable |= bool(tool.get("defer_loading"))

    def _read_built_in(self, kind: str, tool: Json) -> None:
        if _runs_in_client(tool):
            self.offers_tools = True
        elif kind.startswith("web_search"):
            dear = "preview" in kind and self._traits.name.startswith("gpt-4")
            self.search_nano = max(self.search_nano, PREVIEW_SEARCH_NANO if dear else self._tariff.search_nano)
            self._serve(SEARCH_RESULT_TOKENS, self.search_nano)
        elif kind == "file_search":
            results = min(bodies.whole_number(tool, "max_num_results") or MOST_FILE_RESULTS, MOST_FILE_RESULTS)
            self._serve(results * FILE_CHUNK_TOKENS, self._tariff.file_search_nano)
        elif kind == "tool_search":
            self._serve(len(self._fields.get("tools", b"")), 0)
        else:
            self._no_bound(f"the server-side tool {kind!r}", _IN_CLIENT, kind)

    def _serve(self, result_tokens: int, fee_nano: int) -> None:
        """All built-in tools share one `max_tool_calls`, so each use is held as the dearest of them."""
        uses = allowed_uses(self._own_uses) if self._takes_limit else self._own_uses or UNLIMITED_TOOL_USES
        if not self._is_openai:  # The field is OpenAI's. xAI limits only turns, each of which may make many calls.
            self._least_uses = UNLIMITED_TOOL_USES
            uses = max(uses, UNLIMITED_TOOL_USES)
        known = self._tools[0] if self._tools else ServerTool(min(uses, MAX_OUTPUT_TOKENS), 0)
        self._tools = [ServerTool(known.uses, max(known.result_tokens, result_tokens), max(known.fee_nano, fee_nano))]

    def _scan_node(self, kind: str, node: Json, found: PromptFindings) -> None:
        if kind in ("reasoning", "compaction"):
            if not node.get("encrypted_content") and node.get("id"):
                found.unseen = "stored reasoning"
        elif kind == "web_search_call":
            found.extra_tokens += SEARCH_RESULT_TOKENS  # The provider may put its results back.
        elif kind in ("item_reference", "file_search_call", "image_generation_call") or (
            not kind and "id" in node and "role" not in node
        ):
            found.unseen = "a stored item"
        else:
            super()._scan_node(kind, node, found)

    def _work(self, input_tokens: int) -> Work:
        if self._only_compacts:
            return Work(input_tokens + COMPACTION_PROMPT_TOKENS, 0, 0, 1)
        work = tool_loop(input_tokens, self._tools)
        if self._tools and not self._takes_limit:  # The model's longest reply is for all its passes together.
            work = replace(work, input_per_limit=1, output_per_limit=1)
        elif self._tools:  # The limit is for the whole response, so a try after the last use adds only fixed input.
            passes = work.output_per_limit - 1
            work = replace(work, input_per_limit=passes * (passes - 1) // 2, output_per_limit=passes)
        if self._thinking_factor > 1:
            work = replace(work, output_per_limit=work.output_per_limit * self._thinking_factor)
        if not self._pro_mode:
            return work
        # The last draft is written from the others.
        return Work(
            PRO_MODE_READS * work.input + PRO_MODE_PROMPT_TOKENS * work.output_per_limit,
            PRO_MODE_READS * work.input_per_limit + (PRO_MODE_DRAFTS - 1) * work.output_per_limit,
            0,
            PRO_MODE_DRAFTS * work.output_per_limit,
            PRO_MODE_DRAFTS * work.fee_nano,
        )

    def _worst_work(self, input_tokens: int) -> list[PricedWork]:
        worst = super()._worst_work(input_tokens)
        if self._compacts_above is not None and not self._only_compacts:
            # The threshold can also be crossed while the reply is being written.
            worst += [
                self._compaction(attempt)
                for attempt in worst
                if attempt.work.input + (attempt.work.input_per_limit + 1) * self._requested > self._compacts_above
            ]
        return worst

    def _count(self) -> tuple[str, Json] | None:
        return "/responses/input_tokens", self._only(_COUNTED_FIELDS)

    def _edits(self, limit: int | None) -> Json:
        edits = self._tier_edits(limit)
        if limit is not None:
            edits["max_output_tokens"] = limit
            if self._tools:
                uses = self._tools[0].uses
                edits["max_tool_calls"] = uses if self._own_uses is None else min(uses, self._own_uses)
        return edits

    def _parser(self) -> ReplyParser:
        return _ResponsesParser(self, self.search_nano)


class CompactCall(ResponsesCall):
    """`POST /responses/compact` takes no output limit, so the model's longest reply is held."""

    _only_compacts = True

    def _read(self, fields: Json) -> None:
        super()._read(fields)
        self._own_limit = self._minimum = self._unlimited_output("compaction")
        self._stores = False

    def _edits(self, limit: int | None) -> Json:
        return self._tier_edits(limit)


def _runs_in_client(tool: Json) -> bool:
    kind = tool.get("type")
    if kind == "namespace":
        return all(map(_runs_in_client, as_objects(tool.get("tools"))))
    return (
        kind in ("function", "custom", *_CLIENT_TOOLS)
        or (kind == "shell" and as_object(tool.get("environment")).get("type") in (None, "local"))
        or (kind == "tool_search" and tool.get("execution") == "client")
    )


class _ResponsesParser(OpenAIParser):
    MARKERS = markers(rb"response\.(?:output_item|created|completed|incomplete|failed|done)", b'error"(?!: ?null)')
    TEXT = text_after(b'"delta')

    def __init__(self, call: ResponsesCall, search_nano: int) -> None:
        super().__init__(call)
        self._search_nano = search_nano
        self._items: dict[object, str] = {}  # The type of each output item, by its place.
        self._call_ids: set[str] = set()
        self._tool_usage: Json = {}

    def whole(self, reply: Json) -> int:
        self._note(reply)
        self.complete = reply.get("status") not in ("queued", "in_progress")
        self.hit_limit = as_object(reply.get("incomplete_details")).get("reason") == "max_output_tokens"
        self._tool_usage = highest(self._tool_usage, as_object(reply.get("tool_usage")))
        tool_calls = sum(self._item(item, at) for at, item in enumerate(as_objects(reply.get("output"))))
        self._failed(as_object(reply.get("error")))
        return tool_calls

    def event(self, event: Json) -> int:
        kind = event.get("type")
        if kind in ("response.output_item.added", "response.output_item.done"):
            item, at = as_object(event.get("item")), event.get("output_index")
            return self._item(item, at if type(at) is int else as_text(item.get("call_id") or item.get("id")))
        if kind in ("response.completed", "response.incomplete", "response.failed", "response.done"):
            return self.whole(as_object(event.get("response")))
        if kind == "response.created":
            self.model = as_text(as_object(event.get("response")).get("model"))
        elif kind == "error":
            self._failed(as_object(event.get("error")) or event)
        return 0

    def _failed(self, error: Json) -> None:
        self.rejected = error.get("code") in _REJECTIONS and not self._items and not self._usage

    def _item(self, item: Json, at: object) -> bool:
        """Whether this is a tool call for the client that it has not seen yet."""
        kind, call_id = as_text(item.get("type")), as_text(item.get("call_id"))
        if kind == "web_search_call" and as_object(item.get("action")).get("type") not in (None, "search"):
            kind = "page_view"  # Only searches carry a fee.
        seen = call_id in self._call_ids if call_id else self._items.get(at) == kind
        self._items[at] = kind
        self._call_ids.add(call_id)
        return not seen and (
            kind in _CLIENT_CALLS or (kind == "tool_search_call" and item.get("execution") == "client")
        )

    def usages(self) -> list[TokenUsage]:
        kinds = list(self._items.values())
        searches = tokens(as_object(self._tool_usage.get("web_search")), "num_requests")
        usage = self._read_usage("input_tokens", "output_tokens")
        return [
            replace(
                usage,
                searches=max(searches, kinds.count("web_search_call")),  # `tool_usage` may be incomplete.
                search_nano=self._search_nano,
                file_searches=kinds.count("file_search_call"),
            )
        ]
