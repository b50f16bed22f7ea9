import sys

import pytest

from spendgate.testing import FakeProvider
from tests.harness.project import Project


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An app in the test's own folder, whose modules are forgotten afterwards."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield Project(tmp_path)
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def upstream(monkeypatch):
    """The fake provider, with the SDKs' variables pointing at it."""
    with FakeProvider() as provider:
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        yield provider
