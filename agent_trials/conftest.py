import socket

import pytest

from agent_trials.trial import Trial
from spendgate.testing import FakeProvider


def pytest_sessionstart(session):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("real agents run only where loopback is the only network: use `make test-agents`", returncode=2)


@pytest.fixture
def trial(tmp_path):
    with FakeProvider() as provider, FakeProvider() as decoy:
        yield Trial(tmp_path, provider, decoy)
