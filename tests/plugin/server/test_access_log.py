"""The log's line for an HTTP request. test_api.py has it from a real server."""

import asyncio

import pytest
from starlette.responses import JSONResponse

from v41.plugin.common.access_log import AccessLog


def answer(log, status, path="/v1/models", message=""):
    async def send(message):
        pass

    scope = {"type": "http", "method": "GET", "path": path, "client": ("10.0.0.7", 1)}
    asyncio.run(JSONResponse({"error": {"message": message}}, status)(scope, None, log.around(scope, send)))


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("This model's tool 'get_weather' has no 'a[0]'.", "This model's tool 'get_weather' has no 'a[0]'."),
        ('invalid type: string "private", expected a map', "invalid type: string …"),
        ("'private words' is not an object", "…"),
        ("a\nERROR \x1b" + "b" * 1000, "a\\nERROR \\x1b" + "b" * 291 + "…"),
    ],
)
def test_a_cause_is_one_short_line_that_quotes_only_names(caplog, message, cause):
    answer(AccessLog(), 400, message=message)
    assert caplog.messages == [f"GET /v1/models from 10.0.0.7: 400 Bad Request. {cause}"]


def test_the_flags_silence_all_but_refusals(caplog):
    caplog.set_level("INFO", "v41")
    answer(AccessLog(logs_all=False), 200)
    answer(AccessLog(True, frozenset({"/v1/models"})), 200)
    answer(AccessLog(True), 200, "/health")
    assert caplog.messages == []
    answer(AccessLog(True), 503, "/health")
    assert caplog.messages == ["GET /health from 10.0.0.7: 503 Service Unavailable."]
