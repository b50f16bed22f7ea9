"""A ledger stops taking calls while it can still be read. The limits are lowered here, to keep the files small."""

import pytest

from spendgate import ledger as api
from spendgate.errors import LedgerError
from tests.ledger.samples import call, problems, row, start


@pytest.fixture(autouse=True, params=[("document", "MAX_BYTES", 8000), ("table", "MAX_CELLS", 500)], ids=lambda p: p[1])
def _small_limit(request, monkeypatch):
    module, name, limit = request.param
    monkeypatch.setattr(f"spendgate.vmark.{module}.{name}", limit)
    monkeypatch.setattr(f"spendgate.ledger.files.{name}", limit)


def test_a_runs_ledger_is_full_while_a_call_in_flight_still_fits():
    ledger = start(max_usd=2)
    for step in range(100):
        ledger.add(call(step))
        ledger.render()
        if ledger.full:
            break
    ledger.add(call())
    ledger.end("closed")
    document = b"".join(ledger.render())
    assert problems(document) == []
    with pytest.raises(LedgerError, match=r"run\.md is full.*start a new ledger"):
        start(document)
    assert ledger.is_readable
    for step in range(100):
        ledger.add(call(step))
    ledger.render()
    assert not ledger.is_readable


def test_the_gate_shuts_first_and_record_never_leaves_a_file_too_large_to_read(session):
    with pytest.raises(LedgerError, match="is full"):
        for _ in range(200):
            api.gate(session, row(tokens=1), append=True)
    with pytest.raises(LedgerError, match="is full"):
        api.gate(session)
    assert api.record(session, row(tokens=1))
    with pytest.raises(LedgerError, match="the row was not added"):
        for _ in range(200):
            api.record(session, row(tokens=1))
    assert problems(session.read_bytes()) == []
