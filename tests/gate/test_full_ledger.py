"""A ledger at the most that can be read. The limit is lowered here, to keep the files small."""

import time

import openai
import pytest

import spendgate
from spendgate.cli import budget as budget_command
from spendgate.errors import BudgetExceeded
from spendgate.testing import FakeProvider
from tests.gateway.live_run import CHAT


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setattr("spendgate.ledger.files.MAX_CELLS", 200)
    with FakeProvider() as provider:
        yield openai.OpenAI(base_url=provider.env["OPENAI_BASE_URL"], api_key=provider.env["OPENAI_API_KEY"])


def test_a_run_refuses_calls_once_its_ledger_is_full(client, tmp_path):
    with pytest.raises(BudgetExceeded, match="is full"), spendgate.budget(max_usd=9, ledger=tmp_path / "run.md") as run:
        metered = run.instrument(client)
        for _ in range(100):
            metered.chat.completions.create(**CHAT)
            time.sleep(0.05)


def test_an_export_too_large_to_list_sums_its_calls(client, capfd):
    assert budget_command.main(["set", "team", "--max-usd", "9"]) == 0
    with spendgate.budget(parent="team") as run:
        for _ in range(12):
            run.instrument(client).chat.completions.create(**CHAT)
    assert budget_command.main(["export", "team"]) == 0
    assert "each row sums" in capfd.readouterr().err
