"""Bedrock's binary stream, sound and damaged. botocore decodes what the client is given."""

import json
from random import Random

import pytest

from spendgate.errors import BudgetExceeded
from spendgate.metering.bedrock.frames import EventStreamFrames
from tests.clouds import fuzz_frames
from tests.clouds.driver import Account, bedrock
from tests.clouds.fuzz_frames import FRAMES, OPERATIONS, decoded, sealed, sound_stream
from tests.metering.driver import cost, read

each_operation = pytest.mark.parametrize("operation", OPERATIONS)


def reading(operation, *chunks, **options):
    return read(Account().meter.open(bedrock(operation)), *chunks, headers=FRAMES, limit=4000, **options)


@each_operation
def test_a_stream_that_comes_byte_by_byte_is_relayed_whole_and_charged_its_bill(operation):
    frames, bill = sound_stream(operation)
    stream = b"".join(frames)
    reader, got = reading(operation, *(stream[at : at + 1] for at in range(len(stream))))
    assert (got, cost(reader.outcome.lines)) == (stream, bill)


@each_operation
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda frame: frame[:-9] + b"#" + frame[-8:], "the checksum of a frame is wrong"),
        (lambda frame: b"\x01" + frame[1:], "the checksum of a frame's lengths is wrong"),
        (lambda frame: sealed(b"", b"", size=2**31), "an impossible length"),
        (lambda frame: sealed(b"\x05ab", b"{}"), "the headers of a frame are malformed"),
        (lambda frame: frame[:20], "it ends in the middle of a frame"),
    ],
)
def test_a_damaged_frame_becomes_an_error_and_the_hold_is_charged(operation, damage, cause):
    frames, _ = sound_stream(operation)
    for at in (0, 3):
        reader, got = reading(
            operation, *frames[:at], damage(frames[at]), *([] if "ends" in cause else frames[at + 1 :])
        )
        *passed, error = decoded(got)
        assert (len(passed), error.headers[":message-type"]) == (at, "exception")
        assert cause in json.loads(error.payload)["message"]
        assert reader.outcome.state == "assumed"


@each_operation
@pytest.mark.parametrize(("kind", "state"), [("throttlingException", "rejected"), ("modelTimeoutException", "assumed")])
def test_an_exception_before_any_event_is_free_only_if_the_call_was_turned_down(operation, kind, state):
    head = b"\x0d:message-type\x07\x00\x09exception\x0f:exception-type\x07\x00%c%b" % (len(kind), kind.encode())
    reader, got = reading(operation, frame := sealed(head, b'{"message":"No."}'))
    assert (got, reader.outcome.state) == (frame, state)


@each_operation
def test_a_refused_tool_call_ends_the_stream_with_an_exception_and_the_reply_is_still_charged(operation):
    def refuse(count):
        raise BudgetExceeded("no tool calls are left")

    frames, bill = sound_stream(operation)
    reader, got = reading(operation, *frames, use_tools=refuse)
    *passed, error = decoded(got)
    assert error.headers[":exception-type"] == "validationException"
    assert json.loads(error.payload)["message"] == "no tool calls are left; the reply is withheld"
    assert (got.startswith(b"".join(frames[: len(passed)])), b"look" in got) == (True, False)
    assert cost(reader.outcome.lines) == bill


def test_headers_of_every_type_are_passed_over():
    values = [b"", b"", b"1", b"22", b"4444", b"8" * 8, b"\x00\x02\xff\xfe", b"\x00\x01t", b"8" * 8, b"u" * 16]
    head = b"".join(b"\x01%c%c%b" % (97 + kind, kind, value) for kind, value in enumerate(values))
    frame = sealed(head + b"\x0b:event-type\x07\x00\x08metadata", b"{}")
    assert len(decoded(frame)[0].headers) == 11
    assert (EventStreamFrames().take(frame), EventStreamFrames().payload(frame)) == (frame, b'{"metadata":{}}')


def test_the_streams_that_the_fuzzer_keeps_and_its_first_seeds():
    for case in json.loads(fuzz_frames.CASES.read_text()):
        fuzz_frames.check(case["operation"], bytes.fromhex(case["stream"]), Random(0))
    sound = {operation: sound_stream(operation) for operation in OPERATIONS}
    for seed in range(200):
        fuzz_frames.attempt(seed, sound)
