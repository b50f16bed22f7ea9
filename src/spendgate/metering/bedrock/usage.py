"""Bedrock: the replies of Converse, and those of InvokeModel in a maker's own format."""

from collections.abc import Mapping

from spendgate.metering.bedrock.common import shown_model, variant_of
from spendgate.metering.bedrock.frames import EVERY_FRAME
from spendgate.metering.bodies import Json, as_object, as_objects, as_text
from spendgate.metering.pricing.tariffs import TokenUsage
from spendgate.metering.replies import ReplyParser, text_after, tokens

_METRICS = "amazon-bedrock-invocationMetrics"


class ConverseParser(ReplyParser):
    MARKERS = EVERY_FRAME
    TEXT = text_after(b'"text')

    def __init__(self, *, caches_long: bool) -> None:
        self._caches_long = caches_long
        self._metadata: Json = {}

    def whole(self, reply: Json) -> int:
        self._finish(reply)
        self.hit_limit = reply.get("stopReason") == "max_tokens"
        message = as_object(as_object(reply.get("output")).get("message"))
        return sum(map(_calls_client, as_objects(message.get("content"))))

    def event(self, event: Json) -> int:
        if "messageStop" in event:
            self.hit_limit = as_object(event["messageStop"]).get("stopReason") == "max_tokens"
        if "metadata" in event:
            self._finish(as_object(event["metadata"]))
        return _calls_client(as_object(as_object(event.get("contentBlockStart")).get("start")))

    def _finish(self, metadata: Json) -> None:
        self._metadata, self.complete = metadata, True
        router = as_object(as_object(metadata.get("trace")).get("promptRouter"))
        self.model = shown_model(as_text(router.get("invokedModelId")))

    def usages(self) -> list[TokenUsage]:
        usage = as_object(self._metadata.get("usage"))
        # Nova's own format ends these two names in `Count`.
        read = max(tokens(usage, "cacheReadInputTokens"), tokens(usage, "cacheReadInputTokenCount"))
        written = max(tokens(usage, "cacheWriteInputTokens"), tokens(usage, "cacheWriteInputTokenCount"))
        details = as_objects(usage.get("cacheDetails"))
        short = sum(tokens(part, "inputTokens") for part in details if part.get("ttl") == "5m")
        long = sum(tokens(part, "inputTokens") for part in details if part.get("ttl") != "5m")
        written = max(written, short + long)
        tier = as_text(as_object(self._metadata.get("serviceTier")).get("type"))
        latency = as_text(as_object(self._metadata.get("performanceConfig")).get("latency"))
        return [
            TokenUsage(
                tokens(usage, "inputTokens", required=True) + read + written,
                tokens(usage, "outputTokens", required=True),
                read,
                written,
                written - short
                if self._caches_long
                else long,  # Writes that the details leave out may be the dear kind.
                variant=variant_of(tier, latency) or None,
            )
        ]


def _calls_client(block: Json) -> bool:
    return "toolUse" in block and as_object(block["toolUse"]).get("type") != "server_tool_use"


class PromptParser(ReplyParser):
    """Bedrock counts for every maker alike: in a reply's headers, or in the last event of its stream."""

    MARKERS = EVERY_FRAME
    TEXT = ConverseParser.TEXT

    def __init__(self, headers: Mapping[str, str], *, generates: bool) -> None:
        self._generates = generates
        self._counts: Json = {}
        for side in ("input", "output"):
            if (count := headers.get(f"x-amzn-bedrock-{side}-token-count", "")).isdecimal() and len(count) < 16:
                self._counts[f"{side}TokenCount"] = int(count)

    def whole(self, reply: Json) -> int:
        self.event(reply)
        self.complete = True
        # For a proxy that drops the headers: Titan and Llama repeat the counts in their bodies.
        result = (as_objects(reply.get("results")) or [{}])[0]
        in_body = {
            "inputTokenCount": reply.get("inputTextTokenCount", reply.get("prompt_token_count")),
            "outputTokenCount": result.get("tokenCount", reply.get("generation_token_count")),
        }
        self._counts = in_body | self._counts
        return 0

    def event(self, event: Json) -> int:
        for part in (event, *as_objects(event.get("results") or event.get("outputs"))):
            self.hit_limit |= (part.get("completionReason") or part.get("stop_reason")) in ("LENGTH", "length")
        if _METRICS in event:
            self._counts, self.complete = as_object(event[_METRICS]), True
        return 0

    def usages(self) -> list[TokenUsage]:
        output = tokens(self._counts, "outputTokenCount", required=self._generates)
        return [TokenUsage(tokens(self._counts, "inputTokenCount", required=True), output)]
