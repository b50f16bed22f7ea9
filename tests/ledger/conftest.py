import pytest

from tests.ledger.samples import SESSION


@pytest.fixture
def session(tmp_path):
    """A copy of the example: five calls, $0.4266 of $2.00."""
    path = tmp_path / "session.md"
    path.write_bytes(SESSION)
    return path
