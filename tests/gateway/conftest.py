import os
import subprocess

import pytest

from spendgate.testing import FakeProvider
from tests.gateway.live_run import LiveRun


@pytest.fixture
def provider():
    with FakeProvider() as provider:
        yield provider


@pytest.fixture
def start(provider, tmp_path):
    """Starts `spendgate run` around a child that only waits, so that the test itself can play the agent."""
    runs = []

    def start(*flags, env=None):
        runs.append(LiveRun(tmp_path, flags, {**os.environ, **provider.env, **(env or {})}))
        return runs[-1]

    yield start
    for run in runs:
        run.process.kill()
        subprocess.Popen.__exit__(run.process, None, None, None)
