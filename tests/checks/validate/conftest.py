import json

import pytest

from tests.checks.validate.mock_server import Clock, Mock, serving
from tests.cli.conftest import v41  # noqa: F401


@pytest.fixture
def mock():
    with serving(Mock()) as server:
        yield server


@pytest.fixture
def clock(mock, monkeypatch):
    """Makes the mock's delays the only time that passes. For one client at a time."""
    mock.clock = Clock()
    monkeypatch.setattr("v41.checks.validate.client.perf_counter", mock.clock)


@pytest.fixture
def validate(v41, mock):  # noqa: F811
    """Runs `v41 validate` on the mock. The result also has `report`, the JSON, and `check`, the first check in it."""

    def run(*arguments):
        result = v41("validate", "--url", mock.url, "--texts-url", f"{mock.url}/no-texts", "--json", *arguments)
        if result.stdout:
            result.report = json.loads(result.stdout)
            result.check = next(iter(result.report["checks"].values()))
        return result

    return run
