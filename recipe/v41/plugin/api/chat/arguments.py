"""vLLM's tool parser, which turns markup into JSON arguments, less eager to change a value's type."""

from typing import Any

from vllm.parser.deepseek_v41 import DeepSeekV41Parser
from vllm.tool_parsers.deepseekv41_engine_tool_parser import DeepSeekV41EngineToolParser
from vllm.tool_parsers.utils import extract_types_from_schema

from v41.plugin.compat.border import overrides, require


def is_only_text(schema: object) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "string"


def _may_be_text(schema: object) -> bool:
    return "string" in extract_types_from_schema(schema)


class _Engine(DeepSeekV41Parser):
    """vLLM takes a schema without `type`, such as a `$ref`, to mean a string, and the string "1" for a number if the
    schema allows both. We convert only what is plainly mistyped, so any string that may be one can also stream.
    """

    @staticmethod
    @overrides(DeepSeekV41Parser)
    def _coerce_dict(args: dict[str, Any], properties: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        mistyped = {
            name: properties.get(name)
            for name, value in args.items()
            if (
                not _may_be_text(properties.get(name)) if isinstance(value, str) else is_only_text(properties.get(name))
            )
        }
        return DeepSeekV41Parser._coerce_dict(args, mistyped)

    @staticmethod
    @overrides(DeepSeekV41Parser)
    def _streamable_string_keys(properties: dict[str, Any]) -> set[str] | None:
        return {name for name, schema in properties.items() if _may_be_text(schema)} if properties else None


require(DeepSeekV41EngineToolParser, "_parser_engine_cls")


class ArgumentParser(DeepSeekV41EngineToolParser):
    _parser_engine_cls = _Engine
