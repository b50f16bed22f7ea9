"""Anthropic Messages: the reply."""

from spendgate.budgets.value import replace
from spendgate.metering.bodies import MAX_NAME_LENGTH, Json, as_object, as_objects, as_text
from spendgate.metering.models import traits
from spendgate.metering.pricing.tariffs import STANDARD, TokenUsage
from spendgate.metering.replies import ReplyParser, highest, markers, text_after, tokens

GEO_PERCENT = 110

# A refusal before any output is free in these categories. In any other, known or not, its input is billed.
_FREE_REFUSALS = (None, "cyber", "cryptanalysis", "general_harms")
_ATTEMPTS = ("message", "fallback_message")


class MessagesParser(ReplyParser):
    MARKERS = markers(b"message_", b"block_start", b'error"')
    TEXT = text_after(rb'_delta", ?"(?:text|thinking|partial_json)')

    def __init__(self, model: str, geo: str, *, caches_long: bool) -> None:
        self._model, self._geo, self._caches_long = model, geo, caches_long
        self._usage: Json = {}
        self._started = self._has_content = self._declined_free = False
        self._declined: list[tuple[str, bool]] = []  # Each model that gave way to a fallback, and if that was free.

    def whole(self, reply: Json) -> int:
        self.complete = True
        return self._message(reply)

    def event(self, event: Json) -> int:
        kind = event.get("type")
        if kind == "message_start":
            return self._message(as_object(event.get("message")))
        if kind == "content_block_start":
            return self._block(as_object(event.get("content_block")))
        if kind == "message_delta":
            usage, delta = as_object(event.get("usage")), as_object(event.get("delta"))
            if any(step.get("type") != "message" for step in as_objects(usage.get("iterations"))):
                # The start gave the counts of an earlier attempt or of a compaction, which are now listed apart.
                self._usage |= {name: value for name, value in usage.items() if value is not None}
            else:
                self._usage = highest(self._usage, usage)  # These are running totals.
            self._stopped(delta, usage)
            self.complete = bool(delta.get("stop_reason")) and "output_tokens" in usage
        elif kind == "error" and not self._has_content and not self.complete:
            self.complete = self._started
            self._usage["output_tokens"] = 0  # Only the input that it reported is charged.
        return 0

    def _message(self, message: Json) -> int:
        self._started = True
        self._usage = highest(self._usage, as_object(message.get("usage")))
        self.model = as_text(message.get("model"))
        self.reply_id = as_text(message.get("id"))
        self._stopped(message, as_object(message.get("usage")))
        return sum(map(self._block, as_objects(message.get("content"))))

    def _block(self, block: Json) -> bool:
        self._has_content = block.get("type") != "fallback"  # It is of the attempt that is under way.
        if not self._has_content:
            model = as_text(as_object(block.get("from")).get("model"))[:MAX_NAME_LENGTH]
            self._declined.append((traits(model).name, _is_free(block, "trigger")))
        return block.get("type") == "tool_use"

    def _stopped(self, ending: Json, usage: Json) -> None:
        self.hit_limit = ending.get("stop_reason") == "max_tokens"
        # A reply that is refused part of the way may come back without what was written, which is billed.
        before_output = ending.get("stop_reason") == "refusal" and not usage.get("output_tokens")
        self._declined_free = before_output and _is_free(ending, "stop_details")

    def _gave_way_free(self, attempt: Json) -> bool:
        """Whether an attempt that a fallback took over declined before any output, in a free category."""
        name = traits(as_text(attempt.get("model"))[:MAX_NAME_LENGTH] or self._model).name
        verdicts = [free for model, free in self._declined if model == name] or [free for _, free in self._declined]
        return not attempt.get("output_tokens") and bool(verdicts) and all(verdicts)

    def answering_model(self) -> str:
        steps = as_objects(self._usage.get("iterations"))
        return "" if any(step.get("type") == "fallback_message" for step in steps) else self.model

    def usages(self) -> list[TokenUsage]:
        self.note_cost(self._usage)
        last_is_free = self._declined_free and not self._has_content
        if steps := as_objects(self._usage.get("iterations")):
            billed = self._attempts([step for step in steps if step.get("type") in _ATTEMPTS], last_is_free)
            # Compaction and advisors are not in the totals.
            usages = [self._read(step) for step in steps if step.get("type") not in _ATTEMPTS]
        else:
            billed, usages = [] if last_is_free else [self._read(self._usage)], []
        if not billed:
            return usages
        if not (billed[0].input or self.reported_nano or any(usage.input for usage in billed + usages)):
            raise ValueError("some proxies fill the usage with zeros")
        if searches := tokens(as_object(self._usage.get("server_tool_use")), "web_search_requests"):
            billed[0] = replace(billed[0], searches=searches)
        return billed + usages

    def _attempts(self, steps: list[Json], last_is_free: bool) -> list[TokenUsage]:
        if not any(step["type"] == "fallback_message" for step in steps):
            largest = max((self._read(step).input for step in steps), default=None)
            return [] if last_is_free else [replace(self._read(self._usage), prompt=largest)]
        # The totals cover only the last attempt, whose model the reply names.
        billed = [self._read(step) for step in steps[:-1] if not self._gave_way_free(step)]
        return billed if last_is_free else [*billed, self._read(steps[-1], self.model)]

    def _read(self, usage: Json, otherwise: str = "") -> TokenUsage:
        read, written = tokens(usage, "cache_read_input_tokens"), tokens(usage, "cache_creation_input_tokens")
        split = as_object(usage.get("cache_creation"))
        short, long = tokens(split, "ephemeral_5m_input_tokens"), tokens(split, "ephemeral_1h_input_tokens")
        written = max(written, short + long)
        model = (as_text(usage.get("model")) or otherwise or self._model)[:MAX_NAME_LENGTH]
        named = model != self._model and traits(model).name != traits(self._model).name
        in_us = (self._usage.get("inference_geo") or self._geo) == "us"
        regional = in_us and traits(model if named else self.answering_model()[:MAX_NAME_LENGTH] or model).regional
        speed = "standard" if usage.get("type") == "advisor_message" else as_text(self._usage.get("speed"))
        return TokenUsage(
            tokens(usage, "input_tokens") + read + written,
            tokens(usage, "output_tokens", required=True),
            read,
            written,
            written - short if self._caches_long else long,  # Writes that the split leaves out may be the dear kind.
            model=model if named else "",
            variant=STANDARD if speed == "standard" else speed or None,
            percent=GEO_PERCENT if regional else 100,
        )


def _is_free(holder: Json, name: str) -> bool:
    """Whether a refusal's details give a free category. Details that a relay has dropped give none."""
    return name in holder and as_object(holder[name]).get("category") in _FREE_REFUSALS
