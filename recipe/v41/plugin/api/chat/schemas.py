"""JSON Schemas that a reply must satisfy: the check of a finished reply, and the form that xgrammar enforces.

xgrammar passes over the keywords that it lacks, and over those that stand beside `enum`, `$ref` or `anyOf`. So a schema
is rewritten to do without them, or else refused.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

import jsonschema_rs
from llguidance import LLMatcher

from v41.plugin.api.chat.arguments import resolve
from v41.plugin.api.errors import ApiError, BrokenReplyError
from v41.plugin.api.protocol import Json, Tool

_KEYWORDS_OF_TYPE = {
    "string": {"pattern", "minLength", "maxLength"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "object": {
        *("properties", "required", "additionalProperties", "unevaluatedProperties"),
        *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
    },
}
_ALTERNATIVES = ("$ref", "anyOf", "oneOf", "allOf")
_CONSTRAINTS = {"type", *_ALTERNATIVES}.union(*_KEYWORDS_OF_TYPE.values())
_UNENFORCEABLE = (
    *("not", "if", "contains", "uniqueItems", "unevaluatedItems", "$dynamicRef", "$recursiveRef"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
)
_DEFINITIONS = ("$defs", "definitions")
_SUBSCHEMAS = ("items", "additionalProperties", "unevaluatedProperties", "propertyNames")
_LOWER_BOUNDS, _UPPER_BOUNDS = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_LARGEST_MULTIPLE, _WIDEST_RANGE_OF_MULTIPLES = 1024, 10_000  # xgrammar's

_ANY_JSON_TEXT = r"[\s\S]*"
_ANY_ARGUMENT_TEXT = "(?:[^｜]|｜+[^｜D])*"  # short of the marker in the tag that ends the argument
_REGEX_TOKEN = re.compile(r"\\.|\[(?:\\.|[^]\\])*]|\(\?<?[=!]|.", re.DOTALL)
_BEYOND_A_GRAMMAR = re.compile(r"\(\?<?[=!]|\\[1-9bBkpP]")  # lookaround, back-references and Unicode's classes


class UnenforceableError(Exception):
    """Its text names the keyword."""


class Validators:
    """Those of one request's strict tools and output."""

    def __init__(self, strict_tools: Iterable[Tool] = (), output: Json | None = None) -> None:
        self._tools = {tool.name: _validator(tool.parameters or {}, f"the tool {tool.name!r}") for tool in strict_tools}
        self._output = None if output is None else _validator(output, "the output")

    def flaw_of_call(self, tool: str, arguments: str) -> str | None:
        flaw = tool in self._tools and _flaw(self._tools[tool], arguments)
        return f"the schema of {tool!r} rejects its arguments: {flaw}" if flaw else None

    def check_output(self, text: str) -> None:
        if self._output is not None and (flaw := _flaw(self._output, text)):
            raise BrokenReplyError("The model wrote an answer that the output's schema rejects", flaw)


def for_xgrammar(schema: Json, is_tool: bool = False) -> Json:
    """A schema that xgrammar enforces in full, and that allows nothing that `schema` rejects. `schema` is valid."""
    root = {"type": "object"} | schema if is_tool and "$ref" not in schema else schema
    rewritten: Json = _rewrite(root, root, _ANY_JSON_TEXT, _ANY_ARGUMENT_TEXT if is_tool else _ANY_JSON_TEXT)
    return rewritten


def _validator(schema: Json, subject: str) -> jsonschema_rs.Validator:
    try:
        return jsonschema_rs.validator_for(schema, offline=True, validate_formats=False)
    except ValueError as error:
        raise ApiError(f"The schema of {subject} is not valid: {_describe(error)}.") from None


def _flaw(validator: jsonschema_rs.Validator, text: str) -> str | None:
    try:
        validator.validate(json.loads(text))
    except (ValueError, RecursionError) as error:
        return _describe(error)
    return None


def _describe(error: Exception) -> str:
    if not isinstance(error, jsonschema_rs.ValidationError):
        return str(error)
    place = "/".join(map(str, error.instance_path))
    return f"{error.message}, at {place}" if place else error.message


def _rewrite(schema: Any, root: Json, padding: str = _ANY_JSON_TEXT, member_padding: str = _ANY_JSON_TEXT) -> Any:
    """`padding` matches the text round a pattern's match in this value, and `member_padding` in its properties."""
    if not isinstance(schema, dict):
        return schema
    node = dict(schema)
    for keyword in _DEFINITIONS:
        if isinstance(node.get(keyword), dict):
            node[keyword] = {name: _rewrite(each, root) for name, each in node[keyword].items()}
    if "enum" in node or "const" in node:
        return _valid_values(schema, root) | {keyword: node[keyword] for keyword in _DEFINITIONS if keyword in node}
    if keyword := next((name for name in _UNENFORCEABLE if node.get(name, False) is not False), ""):
        raise UnenforceableError(f"the keyword {keyword}")
    if keyword := next((name for name in _ALTERNATIVES if name in node), ""):
        beside = {name: node.pop(name) for name in schema if name in _CONSTRAINTS and name != keyword}
        _check_alternatives(keyword, node[keyword], beside, root)
        if keyword != "$ref":
            node[keyword] = [
                _rewrite(_merged(keyword, branch, beside, root), root, padding, member_padding)
                for branch in node[keyword]
            ]
        return node

    if "type" not in node and (types := [kind for kind, own in _KEYWORDS_OF_TYPE.items() if own & node.keys()]):
        node["type"] = types if len(types) > 1 else types[0]
    if "pattern" in node:
        _rewrite_pattern(node, padding)
    elif "minLength" in node or "maxLength" in node:
        node.pop("format", None)  # a mere annotation, for which xgrammar would give the lengths up
    if "multipleOf" in node and not _is_enforceable_multiple(node):
        raise UnenforceableError("the keyword multipleOf")
    _rewrite_object(node, root, member_padding)
    node |= {keyword: _rewrite(node[keyword], root) for keyword in _SUBSCHEMAS if keyword in node}
    if "prefixItems" in node:
        node["prefixItems"] = [_rewrite(item, root) for item in node["prefixItems"]]
    return node


def _valid_values(schema: Json, root: Json) -> Json:
    definitions = {keyword: root[keyword] for keyword in ("$schema", *_DEFINITIONS) if keyword in root}
    values = [schema["const"]] if "const" in schema else schema["enum"]
    if not (valid := list(filter(_validator(definitions | schema, "an enum").is_valid, values))):
        raise UnenforceableError("an enum or const of which no value is valid")
    return {"enum": valid}


def _check_alternatives(keyword: str, value: Any, beside: Json, root: Json) -> None:
    if keyword == "$ref":
        _merged(keyword, {keyword: value}, beside, root)
    elif keyword == "allOf" and len(value) > 1:
        raise UnenforceableError("the keyword allOf")
    elif keyword == "oneOf":  # xgrammar takes it for anyOf, which is right only if no value fits two branches
        definitions = {name: root[name] for name in _DEFINITIONS if name in root}
        if LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(definitions | beside | {keyword: value})):
            raise UnenforceableError("a oneOf whose branches may overlap; use anyOf")


def _merged(keyword: str, branch: Any, beside: Json, root: Json) -> Any:
    """`branch` with the constraints that stood beside its `keyword`."""
    if not isinstance(branch, dict):
        return beside if branch else branch
    target = resolve(branch["$ref"], root) if "$ref" in branch else branch
    known = target if isinstance(target, dict) else {}
    extra = {name: value for name, value in beside.items() if known.get(name) != value}
    if clashes := [name for name in extra if name in known or target is not branch]:
        raise UnenforceableError(f"the keyword {clashes[0]} beside {keyword}")
    return branch | extra


def _rewrite_object(node: Json, root: Json, padding: str) -> None:
    if node.get("propertyNames") in ({}, {"type": "string"}):
        del node["propertyNames"]
    if unlisted := [name for name in node.get("required", ()) if name not in node.get("properties", ())]:
        node["properties"] = node.get("properties", {}) | dict.fromkeys(unlisted, node.get("additionalProperties", {}))
    kinds = [keyword for keyword in ("properties", "patternProperties", "propertyNames") if node.get(keyword)]
    if len(kinds) > 1 or len(node.get("patternProperties", ())) > 1:
        raise UnenforceableError(f"the keyword {kinds[-1]} beside other rules for the names")
    if "properties" in kinds:
        node["properties"] = {name: _rewrite(each, root, padding) for name, each in node["properties"].items()}
    if "patternProperties" in kinds:
        ((pattern, value),) = node["patternProperties"].items()
        node["patternProperties"] = {_anchored(pattern, '[^"<>]*'): _rewrite(value, root, padding)}


def _rewrite_pattern(node: Json, padding: str) -> None:
    pattern = node.pop("pattern")
    if "format" in node and _needs_more_than_a_grammar(pattern):
        return  # as in zod's email. The format steers the model, and the finished reply is checked by the pattern
    node.pop("format", None)
    node["pattern"] = _anchored(pattern, padding)
    shortest = node.pop("minLength", 0)
    if "maxLength" in node or shortest > 1 or (shortest and _validator({"pattern": pattern}, "a pattern").is_valid("")):
        raise UnenforceableError("the keyword pattern beside minLength or maxLength")


def _needs_more_than_a_grammar(pattern: str) -> bool:
    return any(map(_BEYOND_A_GRAMMAR.fullmatch, _REGEX_TOKEN.findall(pattern)))


def _anchored(pattern: str, padding: str) -> str:
    """xgrammar matches a pattern against the whole string, and JSON Schema against any part of it."""
    if _needs_more_than_a_grammar(pattern):
        raise UnenforceableError(f"the pattern {pattern}")
    branches: list[list[str]] = [[]]
    depth = 0
    for token in _REGEX_TOKEN.findall(pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token)
    return "|".join(
        f"{'' if '^' in tokens else padding}{''.join(tokens)}{'' if '$' in tokens else padding}" for tokens in branches
    )


def _is_enforceable_multiple(node: Json) -> bool:
    lower, upper = ([node[name] for name in names if name in node] for names in (_LOWER_BOUNDS, _UPPER_BOUNDS))
    is_narrow = bool(lower and upper) and min(upper) - max(lower) < _WIDEST_RANGE_OF_MULTIPLES
    is_small = isinstance(node["multipleOf"], int) and node["multipleOf"] <= _LARGEST_MULTIPLE
    return node["type"] == "integer" and is_small and (is_narrow or not (lower or upper))
