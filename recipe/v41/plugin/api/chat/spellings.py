"""Keeps the prompt the same when a client sends the same JSON in other words.

Clients parse a call's arguments and write them out again: keys move, 1.0 becomes 1, defaults are filled in. A fixed
order of keys would not do, because the cache holds the order that the model wrote. So the first spelling seen stands.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache

from v41.plugin.api.chat.spelling_file import SpellingFile
from v41.settings.machine import MIB

_CAPACITY_BYTES = 64 * MIB  # some thirty conversations of 512K tokens, were they nothing but calls
_ENTRY_BYTES = 256


@dataclass
class _Entry:
    spelling: str
    is_saved: bool = False


class Spellings:
    def __init__(self, file: SpellingFile | None = None, capacity_bytes: int = _CAPACITY_BYTES) -> None:
        """`file` keeps those that a client has departed from, so that snapshots on disk still match after a restart."""
        self._file = file
        self._first: LRUCache[str, _Entry] = LRUCache(capacity_bytes, lambda entry: len(entry.spelling) + _ENTRY_BYTES)
        for key, spelling in file.read() if file else ():
            self._keep(key, _Entry(spelling, is_saved=True))

    def of_arguments(self, tool: str, arguments: dict[str, Any], properties: Mapping[str, Any]) -> str:
        def meaning(given: dict[str, Any]) -> object:
            return tool, {name: value for name, value in given.items() if not _is_default(value, properties.get(name))}

        return self._first_seen(arguments, meaning)

    def of_tools(self, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        first: list[dict[str, Any]] = json.loads(self._first_seen(tools, lambda given: sorted(map(_canonical, given))))
        return first

    def _first_seen(self, value: Any, meaning: Callable[[Any], object]) -> str:
        key, spelling = hashlib.sha256(_canonical(meaning(value)).encode()).hexdigest(), json.dumps(value)
        entry = self._first.get(key)
        if entry is None:
            self._keep(key, _Entry(spelling))
            return spelling
        if entry.spelling != spelling and not entry.is_saved and self._file is not None:
            self._file.append(key, entry.spelling)
            entry.is_saved = True
        return entry.spelling

    def _keep(self, key: str, entry: _Entry) -> None:
        if self._first.getsizeof(entry) <= self._first.maxsize:
            self._first[key] = entry


def _is_default(value: object, schema: object) -> bool:
    return isinstance(schema, dict) and "default" in schema and _canonical(schema["default"]) == _canonical(value)


def _canonical(value: object) -> str:
    return json.dumps(json.loads(json.dumps(value), parse_float=_number), sort_keys=True)


def _number(text: str) -> float:
    value = float(text)
    return int(value) if value.is_integer() else value
