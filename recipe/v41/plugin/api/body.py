"""Reads a request's body, within limits that keep one request from taking the server's memory or stack."""

import json
import re
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

from starlette.requests import Request
from vllm.exceptions import VLLMValidationError

from v41.plugin.api.failure import Failure
from v41.settings.machine import MIB

Json = dict[str, Any]

MAX_BODY_BYTES = 64 * MIB
MAX_NESTING = 128
MAX_CONTAINERS = 2_000_000  # objects and arrays, each of which costs some hundred times its two bytes


_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
"""Claude Code's. It holds a hash that changes with each request, and says nothing to the model."""


def without_billing_line(text: str) -> str:
    return _BILLING_LINE.sub("", text)


async def read_body(request: Request) -> Json:
    data = bytearray()
    declared = int(request.headers.get("content-length", 0))
    if declared <= MAX_BODY_BYTES:
        async for piece in request.stream():
            data += piece
            if len(data) > MAX_BODY_BYTES:
                break
    if max(declared, len(data)) > MAX_BODY_BYTES:
        raise Failure(f"The body is larger than {MAX_BODY_BYTES // MIB} MiB.", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    return parse_body(data)


def parse_body(data: bytes | bytearray) -> Json:
    if data.count(b"{") + data.count(b"[") > MAX_CONTAINERS and _count_containers(data) > MAX_CONTAINERS:
        raise Failure(f"The body has more than {MAX_CONTAINERS} objects and arrays.")
    try:
        body = json.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise Failure(f"The body is not UTF-8: see byte {error.start}.") from None
    except ValueError as error:
        raise Failure(f"The body is not JSON: {error}.") from None
    except RecursionError:
        raise Failure(_too_deep("The body")) from None
    if not isinstance(body, dict):
        raise Failure("The body must be a JSON object.")
    check_nesting(body, "The body")
    return body


def encode_body(body: Json) -> bytes:
    """Also refuses what Python's parser accepts beyond JSON and Unicode."""
    fields = []
    for name, value in body.items():
        try:
            fields.append(json.dumps({name: value}, ensure_ascii=False, allow_nan=False)[1:-1].encode())
        except UnicodeEncodeError:
            raise Failure(f"{name!a} holds half of a surrogate pair, which is not Unicode text.") from None
        except ValueError:
            raise Failure(f"{name!a} holds NaN or an infinite number.") from None
    return b"{" + b",".join(fields) + b"}"


def check_nesting(value: Json, subject: str) -> None:
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        members = (item for parent in level for item in (parent.values() if isinstance(parent, dict) else parent))
        level = [item for item in members if type(item) in (dict, list)]
        if not level:
            return
    raise VLLMValidationError(_too_deep(subject))


def check_unicode(value: Json, subject: str) -> None:
    """For JSON that was held in a string, and so has escaped `encode_body`."""
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise VLLMValidationError(f"{subject} must not hold half of a surrogate pair.") from None


def objects(value: object) -> Iterator[Json]:
    """The objects in what should be a list of them. vLLM's own validation refuses anything else."""
    return (item for item in (value if isinstance(value, list) else ()) if isinstance(item, dict))


def _count_containers(data: bytes | bytearray) -> int:
    """Brackets outside strings."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, bytes(set(range(256)) - set(b'"{['))).replace(b'""', b"")
    return sum(map(len, marks.split(b'"', 2 * MAX_CONTAINERS)[::2]))


def _too_deep(subject: str) -> str:
    return f"{subject} must not nest objects and arrays more than {MAX_NESTING} deep."
