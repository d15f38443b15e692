"""Gives an argument the type that its tool declares, where the model has plainly written another."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from v41.plugin.api.protocol import Json

_TYPE_NAMES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_TEXT_OR_NULL = ({"string"}, {"string", "null"})
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def parse_or_keep(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def resolve(reference: object, root: Json) -> object:
    """The part of `root` that a `$ref` points to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: object = root
    for step in unquote(reference).split("/")[1:]:
        members = {str(place): item for place, item in enumerate(target)} if isinstance(target, list) else target
        target = members.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(members, dict) else None
    return target


class Parameters:
    """A tool's schema, seen through its references and alternatives. Clients' schemas may be malformed in any way."""

    def __init__(self, schema: Json | None) -> None:
        self._root = schema or {}
        self.properties = self._properties(self._root)

    @property
    def sole_parameter(self) -> str | None:
        """The one that a call cannot do without, if there is exactly one."""
        required = self._root.get("required")
        names = required if isinstance(required, list) and required else list(self.properties)
        return names[0] if len(names) == 1 and isinstance(names[0], str) else None

    def may_be_text(self, name: str) -> bool:
        types = self._types(self.properties.get(name))
        return types is None or "string" in types

    def is_only_text(self, name: str) -> bool:
        return self._types(self.properties.get(name)) == {"string"}

    def is_text_or_null(self, name: str) -> bool:
        return self._types(self.properties.get(name)) in _TEXT_OR_NULL

    def convert(self, name: str, value: Any) -> Any:
        return self._convert(value, self.properties.get(name))

    def _convert(self, value: Any, schema: object) -> Any:
        types = self._types(schema)
        if types is None:
            return value
        if isinstance(value, str) and "string" not in types:
            parsed = parse_or_keep(_PYTHON_WORDS.get(value.strip(), value))
            kind = _TYPE_NAMES[type(parsed)]
            if kind in types or (kind in ("integer", "number") and types & {"integer", "number"}):
                value = parsed
        elif types in _TEXT_OR_NULL and not isinstance(value, str | None):
            return json.dumps(value, ensure_ascii=False)
        if isinstance(value, dict):
            properties = self._properties(schema)
            return {name: self._convert(member, properties.get(name)) for name, member in value.items()}
        if isinstance(value, list):
            items = {"anyOf": [node["items"] for node, _ in self._nodes(schema) if "items" in node]}
            return [self._convert(item, items) for item in value]
        return value

    def _properties(self, schema: object) -> Json:
        found: Json = {}
        for node, _ in self._nodes(schema):
            if isinstance(node.get("properties"), dict):
                for name, member in node["properties"].items():
                    found[name] = {"anyOf": [found[name], member]} if name in found else member
        return found

    def _types(self, schema: object) -> set[str] | None:
        """None allows any."""
        types: set[str] = set()
        for node, is_leaf in self._nodes(schema):
            declared = node.get("type")
            values = [node["const"]] if "const" in node else node.get("enum")
            if declared is not None:
                types.update(map(str, declared if isinstance(declared, list) else [declared]))
            elif isinstance(values, list):
                types.update(_TYPE_NAMES[type(value)] for value in values)
            elif is_leaf:
                return None
        return types or None

    def _nodes(self, schema: object) -> Iterator[tuple[Json, bool]]:
        """The schemas that apply to one value, each with whether it leads to no other."""
        waiting, seen = [schema], set()
        while waiting:
            node = waiting.pop()
            if not isinstance(node, dict):
                yield {}, True
            elif id(node) not in seen:
                seen.add(id(node))
                lists = (node.get(keyword) for keyword in ("anyOf", "oneOf", "allOf"))
                others = [other for each in lists if isinstance(each, list) for other in each]
                others += [resolve(node["$ref"], self._root)] if "$ref" in node else []
                waiting += others
                yield node, not others
