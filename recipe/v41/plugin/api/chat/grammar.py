"""The grammar that holds a reply to its request's tools and output format, from where thinking ends."""

import json
import re
from dataclasses import replace

import xgrammar
from llguidance import LLMatcher
from vllm.config import StructuredOutputsConfig
from vllm.parser.abstract_parser import structured_outputs_to_format
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.structured_output.backend_guidance import process_for_additional_properties
from xgrammar.builtin_structural_tag import get_model_structural_tag
from xgrammar.structural_tag import Format, JSONSchemaFormat, OrFormat, StructuralTag

from v41.plugin.api.chat.arguments import Parameters, parse_or_keep
from v41.plugin.api.chat.schemas import UnenforceableError, Validators, for_xgrammar
from v41.plugin.api.errors import ApiError
from v41.plugin.api.protocol import ChatRequest, Json, Tool

_MOST_WHITESPACE = 32  # characters in a row, outside strings. Without a limit, a model can go on with them for ever
_GUIDANCE_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}  # it has no limit
_ANY_NAMES = {"type": "object", "propertyNames": {"pattern": r'^[^"<>\n]+$'}}  # xgrammar's default is an identifier
_LOG_PREFIX = re.compile(r"^\[[^]]*] \S+ ")  # xgrammar's errors begin with the time and a place in its source


def constrain(
    request: ChatRequest, output: StructuredOutputsParams | None, strict_level: str, config: StructuredOutputsConfig
) -> tuple[StructuredOutputsParams | None, Validators]:
    """The grammar, if one is needed, and the checks of the finished reply. `strict_level` is --tool-strict-level."""
    tools = [replace(tool, strict=True) if strict_level == "parameter" else tool for tool in request.callable_tools]
    if request.tool_choice == "required":
        output = None
    schema = _schema_of(output)
    validators = Validators((tool for tool in tools if tool.strict), schema)
    if not tools:
        return output if schema is None else _json_grammar(schema, request.strict_output, config), validators
    is_free = request.tool_choice == "auto" and request.allowed_tools is None and request.parallel_tool_calls
    if is_free and output is None and strict_level == "auto" and not any(tool.strict for tool in tools):
        return None, validators

    choice = "required" if output is not None else request.tool_choice
    functions = [{"type": "function", "function": _function(tool)} for tool in tools]
    calls = get_model_structural_tag(
        "deepseek_v4_1",
        list(functions),
        choice,
        reasoning=False,
        max_whitespace_cnt=_MOST_WHITESPACE,
        parallel_tool_calls=request.parallel_tool_calls,
    ).format
    if output is None:
        return _structural_tag(calls), validators
    answer = structured_outputs_to_format(output) if schema is None else _json_format(schema, request.strict_output)
    assert answer is not None
    _check_that_it_compiles(answer, "the output")
    return _structural_tag(OrFormat(elements=[calls, answer])), validators


def _schema_of(output: StructuredOutputsParams | None) -> Json | None:
    if output is None or (output.json is None and not output.json_object):
        return None
    schema = parse_or_keep(output.json) if isinstance(output.json, str) else output.json
    if output.json is not None and not isinstance(schema, dict):
        raise ApiError("The schema of the output must be a JSON object.")
    return {"type": "object"} if schema is None else schema


def _function(tool: Tool) -> Json:
    if not tool.strict:
        names = Parameters(tool.parameters).properties
        return {"name": tool.name, "parameters": None if all(map(str.isidentifier, names)) else _ANY_NAMES}
    subject = f"the strict tool {tool.name!r}"
    try:
        schema = for_xgrammar(tool.parameters or {"properties": {}}, is_tool=True)
    except UnenforceableError as error:
        raise _refusal(subject, error) from None
    _check_that_it_compiles(JSONSchemaFormat(json_schema=schema, style="deepseek_v4_1_xml"), subject)
    return {"name": tool.name, "parameters": schema}


def _json_grammar(schema: Json, is_strict: bool, config: StructuredOutputsConfig) -> StructuredOutputsParams:
    """For JSON alone, llguidance can stand in for xgrammar. It has more keywords, and escapes in a pattern's text."""
    prefers_guidance = config.backend == "guidance" or '"pattern"' in json.dumps(schema)
    try:
        for_xgrammar(schema)
    except UnenforceableError:
        prefers_guidance = True
    if prefers_guidance and config.backend in ("auto", "guidance"):
        spacing = {"whitespace_flexible": False} if config.disable_any_whitespace else _GUIDANCE_SPACING
        closed = process_for_additional_properties(schema) if config.disable_additional_properties else schema
        # xgrammar refuses the first line, and vLLM then turns to llguidance.
        grammar = f"%llguidance {{}}\nstart: %json {json.dumps(closed | {'x-guidance': spacing})}"
        if not LLMatcher.validate_grammar(grammar):
            return StructuredOutputsParams(grammar=grammar)
    answer = _json_format(schema, is_strict)
    _check_that_it_compiles(answer, "the output")
    if config.disable_any_whitespace or config.backend not in ("auto", "xgrammar"):
        assert isinstance(answer.json_schema, dict)
        return StructuredOutputsParams(json=answer.json_schema)
    return _structural_tag(answer)


def _json_format(schema: Json, is_strict: bool) -> JSONSchemaFormat:
    try:
        schema = for_xgrammar(schema)
    except UnenforceableError as error:
        if is_strict:  # otherwise the grammar does what it can, and the check of the finished reply the rest
            raise _refusal("the output", error) from None
    return JSONSchemaFormat(json_schema=schema, max_whitespace_cnt=_MOST_WHITESPACE)


def _check_that_it_compiles(part: Format, subject: str) -> None:
    """vLLM checks the whole grammar too, but its message names neither the tool nor the cause."""
    try:
        xgrammar.Grammar.from_structural_tag(StructuralTag(format=part))
    except Exception as error:  # xgrammar raises several kinds, of no common base
        raise ApiError(f"No grammar can be made for {subject}: {_LOG_PREFIX.sub('', str(error)).strip()}") from None


def _structural_tag(part: Format) -> StructuredOutputsParams:
    return StructuredOutputsParams(structural_tag=StructuralTag(format=part).model_dump_json())


def _refusal(subject: str, cause: UnenforceableError) -> ApiError:
    return ApiError(f"The schema of {subject} cannot be enforced, because it has {cause}.")
