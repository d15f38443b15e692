"""Makes a route's validation stop at the first bad item of each list or mapping. What it accepts stays the same.

Pydantic would make an error for every item, times every form that an item can have.
"""

from collections.abc import Iterator
from typing import Any

from fastapi.routing import APIRoute
from pydantic import BaseModel
from pydantic_core import SchemaValidator


def fail_fast(route: APIRoute) -> Iterator[tuple[object, str, SchemaValidator]]:
    """Each validator to replace: its owner, its name and the new one."""
    assert route.body_field is not None
    adapter = route.body_field._type_adapter
    # vLLM also makes some items' models itself, and those use their own validators.
    for model in {node["cls"] for node in _nodes(adapter.core_schema) if node.get("type") == "model"}:
        if issubclass(model, BaseModel) and _mark(_own_schema(model)):
            yield model, "__pydantic_validator__", _validator(model.__pydantic_core_schema__)
    _mark(adapter.core_schema)
    yield adapter, "validator", _validator(adapter.core_schema)


def _own_schema(model: type[BaseModel]) -> Any:
    model.model_rebuild()  # OpenAI's models are built at their first use
    return model.__pydantic_core_schema__


def _validator(schema: Any) -> SchemaValidator:
    return SchemaValidator(schema, _use_prebuilt=False)


def _mark(schema: object) -> bool:
    """Whether it has any list or mapping."""
    containers = [node for node in _nodes(schema) if node.get("type") in ("list", "dict")]
    for node in containers:
        node["fail_fast"] = True
    return bool(containers)


def _nodes(schema: object) -> Iterator[dict[str, Any]]:
    waiting, seen = [schema], set()
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict | list | tuple) and id(node) not in seen:
            seen.add(id(node))
            if isinstance(node, dict):
                yield node
            waiting.extend(node.values() if isinstance(node, dict) else node)
