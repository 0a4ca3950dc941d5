import pytest

from popart_autodiff_py import _sdk
from tests.backends import popart_double


@pytest.fixture
def machine(monkeypatch):
    """The test double as `popart`, with a free IPU."""
    return popart_double.install(monkeypatch)


@pytest.fixture
def no_sdk(monkeypatch):
    monkeypatch.setattr(_sdk, "find", lambda: _sdk.Sdk(problem="PopART was not found"))
