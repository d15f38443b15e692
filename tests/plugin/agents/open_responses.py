"""Checks against the Open Responses specification, through the types that are generated from its schema."""

import json
from functools import reduce
from operator import or_

from openresponses_types import types
from pydantic import TypeAdapter

HEADERS = {"OpenResponses-Version": "latest"}

_EVENT = TypeAdapter(reduce(or_, (kind for name, kind in vars(types).items() if name.endswith("StreamingEvent"))))
_NEVER_NULL = (
    "encrypted_content",
    "logprobs",
    "content",
    "verbosity",
    "phase",
)  # the types let these be null or absent


def events_of(response):
    lines = (line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: "))
    return [json.loads(line) for line in lines if line != "[DONE]"]


def response_of(response):
    is_stream = response.headers["content-type"].startswith("text/event-stream")
    return events_of(response)[-1]["response"] if is_stream else response.json()


def assert_valid_response(response):
    types.ResponseResource.model_validate_json(json.dumps(response), strict=True)
    _assert_no_nulls(response)
    for details in ("input_tokens_details", "output_tokens_details") if response["usage"] else ():
        assert {type(count) for count in response["usage"][details].values()} == {int}


def assert_valid_event(event):
    _EVENT.validate_json(json.dumps(event), strict=True)
    _assert_no_nulls(event)


def _assert_no_nulls(value):
    if isinstance(value, dict):
        assert all(value.get(name, "") is not None for name in _NEVER_NULL), value
    for member in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _assert_no_nulls(member)
