"""Reading a stream on its way to the client: what it cost, which tools it calls, and if it has passed its hold."""

import re
from collections import deque
from collections.abc import Callable, Sequence

from spendgate.budgets.records import ASSUMED, Line, Outcome
from spendgate.errors import SpendgateError
from spendgate.metering.bodies import as_object
from spendgate.metering.failures import CUT, WITHHELD, is_rejection
from spendgate.metering.interface import MAX_BODY_BYTES, ReplyReader
from spendgate.metering.replies import HIDDEN, ReplyParser, WholeReader
from spendgate.metering.streams.estimate import OutputEstimate
from spendgate.metering.streams.framing import Framing

_ERROR = re.compile(rb':exception-type|error"(?!: ?null)')


class StreamReader:
    streamed = True

    def __init__(
        self,
        parser: ReplyParser,
        settle: Callable[[], Outcome],
        framing: Framing,
        error_event: Callable[[str], bytes],
        held: Sequence[Line] | None,
    ) -> None:
        self.overrun = False
        self.refusal: SpendgateError | None = None
        self.outcome = ASSUMED
        self._parser, self._settle = parser, settle
        self._framing, self._error_event = framing, error_event
        self._held = held or ()
        self._held_output = sum(line.output_tokens for line in self._held)
        self._estimate = OutputEstimate(self._held_output, parser.TEXT) if held else None
        self._latest: deque[bytes] = deque(maxlen=16)
        self._opening = True  # Nothing has come yet but filler and errors.
        self._failed = False
        self._ended = False  # The client has had our error, and gets nothing more.
        self._kept_back: deque[tuple[int, bytes]] = deque()  # Events from a pending tool call on, with their counts.

    @property
    def pending_tool_calls(self) -> int:
        return self._kept_back[0][0] if self._kept_back else 0

    def release(self, refusal: SpendgateError | None) -> bytes:
        ready = [self._kept_back.popleft()[1]]
        if refusal:
            self.refusal, self._ended = refusal, True
            self._kept_back.clear()
            return self._framing.ending(self._error_event(_withheld(refusal)), ready[0])
        while self._kept_back and not self.pending_tool_calls:
            ready.append(self._kept_back.popleft()[1])
        return b"".join(ready)

    def feed(self, chunk: bytes) -> bytes:
        if self.overrun:
            return b""
        block = self._framing.take(chunk)
        if not block:
            return self._cut() if len(self._framing.pending) > MAX_BODY_BYTES else b""
        self._latest.append(block)
        ready = self._relay(block)
        estimate, parser = self._estimate, self._parser
        if estimate and not parser.complete and (estimate.passed(block) or parser.running_output() > self._held_output):
            return ready + self._cut()
        return ready

    def finish(self) -> bytes:
        rest = b"" if self.overrun else self._relay(bytes(self._framing.pending))
        self._parser.sample = (*self._latest, rest)
        self._framing.pending.clear()
        self._parser.rejected |= self._opening and self._failed
        self.outcome = self._settle()
        if self.overrun and self._parser.running_output() > self._held_output:
            # The bill is at least what was reported so far, which may already be more than the hold.
            self._parser.complete = True
            so_far = self._settle()
            if sum(line.nano_usd for line in so_far.lines) > sum(line.nano_usd for line in self._held):
                self.outcome = so_far
        return rest

    def _relay(self, block: bytes) -> bytes:
        if self._opening and not _ERROR.search(block):
            self._opening = _is_filler(block)
        if self._opening or self._marked(block):
            return b"".join([self._read(event) for event in self._framing.events(block)])
        return self._pass(block)

    def _marked(self, text: bytes) -> bool:
        for marker in self._parser.MARKERS:  # noqa: SIM110 - This runs for every chunk, and `any` doubles its time.
            if marker.search(text):
                return True
        return False

    def _read(self, event: bytes) -> bytes:
        tool_calls = 0
        if self._opening:
            self._read_opening(event)
        if self._marked(event):
            payload = self._framing.payload(event)
            try:
                if payload == b"[DONE]":
                    self._parser.done()
                else:
                    tool_calls = self._parser.event(as_object(self._parser.parse(payload)))
            except (ValueError, RecursionError):
                pass  # The client cannot read it either. If it held the usage, the hold is charged.
        # A parser may answer True for one tool call.
        return b"" if tool_calls == HIDDEN else self._pass(event, int(tool_calls))

    def _read_opening(self, event: bytes) -> None:
        if is_rejection(self._framing.payload(event)):
            self._failed = True
        else:
            self._opening = _is_filler(event)

    def _pass(self, data: bytes, tool_calls: int = 0) -> bytes:
        """Return `data` for the client, unless it has to wait behind a tool call that is not yet admitted."""
        if self._ended:
            return b""
        if tool_calls or self._kept_back:
            self._kept_back.append((tool_calls, data))
            return b""
        return data

    def _cut(self) -> bytes:
        message = f"{CUT}this reply: the provider went past the output limit that it was given"
        ready = self._pass(self._framing.ending(self._error_event(message)))
        self.overrun = self._ended = True
        return ready


def _withheld(refusal: SpendgateError) -> str:
    """A stream of only an error would otherwise read as free to a run behind this gateway."""
    return f"{refusal.message}; {WITHHELD}"


def _is_filler(events: bytes) -> bool:
    """Whether they are only comments, pings and `[DONE]`."""
    return events.count(b"{") == events.count(b'"ping"}')


class MislabelledReader:
    """The content type says events where JSON was asked for, or the reverse. The first byte shows which it is."""

    streamed = True

    def __init__(self, whole: WholeReader, events: StreamReader, error_event: Callable[[str], bytes]) -> None:
        self._whole, self._error_event = whole, error_event
        self._reader: ReplyReader = events
        self._lead: bytearray | None = bytearray()  # What came before that byte, until it comes.

    @property
    def overrun(self) -> bool:
        return self._reader.overrun

    @property
    def refusal(self) -> SpendgateError | None:
        return self._reader.refusal

    @property
    def outcome(self) -> Outcome:
        return self._reader.outcome

    def feed(self, chunk: bytes) -> bytes:
        if self._lead is not None:
            head = chunk.lstrip(b" \t\r\n\xef\xbb\xbf")
            self._lead += chunk
            if not head:
                return b""
            chunk, self._lead = bytes(self._lead), None
            if head.startswith((b"{", b"[")):
                self._reader = self._whole
        return self._reader.feed(chunk)

    def finish(self) -> bytes:
        return self._reader.finish()

    @property
    def pending_tool_calls(self) -> int:
        return self._reader.pending_tool_calls

    def release(self, refusal: SpendgateError | None) -> bytes:
        ready = self._reader.release(refusal)
        return self._error_event(_withheld(refusal)) if refusal and self._reader is self._whole else ready
