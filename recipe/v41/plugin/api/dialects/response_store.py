"""The stored responses of OpenAI's Responses API. They are in memory only, and the least recently used go first."""

import hashlib
from dataclasses import dataclass
from http import HTTPStatus
from threading import Lock
from typing import Any

import orjson
from cachetools import LRUCache

from v41.plugin.api.errors import ApiError
from v41.plugin.api.protocol import Json
from v41.settings.machine import MIB

_CAPACITY_BYTES = 256 * MIB
_ENTRY_BYTES = 320  # the objects round an entry's bytes
_DIGEST_BYTES = 32

_WHY_GONE = "It was not stored, or was deleted, or has gone with a restart or to make room."


@dataclass(frozen=True)
class _Stored:
    response: bytes
    history: bytes  # the digests of its input items and then its output items

    def __len__(self) -> int:
        return len(self.response) + len(self.history)


class ResponseStore:
    """An item is kept once, under its digest, however many responses have it in their history."""

    def __init__(self, capacity_bytes: int = _CAPACITY_BYTES) -> None:
        self._responses: LRUCache[str, _Stored] = LRUCache(capacity_bytes // 2, _size)
        self._items: LRUCache[str | bytes, bytes] = LRUCache(capacity_bytes // 2, _size)  # output items also by id
        self._lock = Lock()

    def add(self, response: Json, input_items: list[Json]) -> None:
        items = [orjson.dumps(item) for item in (*input_items, *response["output"])]
        digests = [hashlib.sha256(item).digest() for item in items]
        stored = _Stored(orjson.dumps(response), b"".join(digests))
        keys = [*digests, *(item["id"] for item in response["output"])]
        with self._lock:
            for key, item in zip(keys, [*items, *items[len(input_items) :]], strict=True):
                if _size(item) <= self._items.maxsize:
                    self._items[key] = item
            if _size(stored) <= self._responses.maxsize:
                self._responses[response["id"]] = stored

    def response(self, response_id: str) -> bytes:
        with self._lock:
            stored = self._responses.get(response_id)
        if stored is None:
            raise ApiError(f"There is no response {response_id!r}. {_WHY_GONE}", status=HTTPStatus.NOT_FOUND)
        return stored.response

    def delete(self, response_id: str) -> None:
        """Later responses keep their own history."""
        output = orjson.loads(self.response(response_id))["output"]
        with self._lock:
            self._responses.pop(response_id, None)
            for item in output:
                self._items.pop(item["id"], None)

    def history(self, response_id: object) -> list[Json]:
        try:
            with self._lock:
                digests = self._responses[str(response_id)].history
                items = [self._items[digests[i : i + _DIGEST_BYTES]] for i in range(0, len(digests), _DIGEST_BYTES)]
        except KeyError:
            message = (
                f"The previous response {response_id!r} is not found. {_WHY_GONE} Send the whole history in input."
            )
            raise ApiError(message, "previous_response_id", code="previous_response_not_found") from None
        return list(map(orjson.loads, items))

    def resolve(self, item: Any) -> Any:
        """The item that `item` refers to, or else `item` itself."""
        match item:
            case {"id": item_id} if item.get("type") == "item_reference" or not (item.get("type") or "role" in item):
                with self._lock:
                    found = self._items.get(str(item_id))
                if found is None:
                    message = f"There is no item {item_id!r}. {_WHY_GONE} With store: false, a client sends it whole."
                    raise ApiError(message, "input", HTTPStatus.NOT_FOUND)
                return orjson.loads(found)
        return item


def _size(entry: bytes | _Stored) -> int:
    return len(entry) + _ENTRY_BYTES
