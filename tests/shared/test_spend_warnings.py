"""What `spendgate spend` says of ledgers whose figures are doubtful."""

import pytest

from tests.ledger.states import STATES

GOOD, OPEN = STATES["good"][0], STATES["open"][0]


@pytest.mark.parametrize("is_edited", [False, True], ids=["as written", "edited"])
@pytest.mark.parametrize("document", [GOOD, OPEN], ids=["closed", "open"])
def test_each_doubt_has_its_own_warning(spendgate, tmp_path, document, is_edited):
    (tmp_path / "run.md").write_bytes(document.replace(b"**$0.11**", b"**$0.01**") if is_edited else document)
    result, fails_check = spendgate("spend", "--ledger", "run.md"), spendgate("check", "run.md").returncode != 0
    assert ("has not closed" in result.stderr, "does not pass" in result.stderr) == (document is OPEN, fails_check)
    assert (fails_check, result.returncode) == (is_edited, int(is_edited or document is OPEN))
