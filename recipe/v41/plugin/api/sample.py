"""Refuses a long conversation by a sample, which has a few items of each shape from each of its lists.

vLLM tries every form on every item, at many times the cost of parsing, before it comes to a bad one. Its own models
judge the sample, so only what it would refuse is refused.
"""

from typing import Any, cast

from openai.types.chat import ChatCompletionMessageToolCallUnionParam
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails
from vllm.entrypoints.openai.responses.utils import construct_chat_messages_with_tool_call
from vllm.exceptions import VLLMValidationError
from vllm.tokenizers.deepseek_v41 import _make_escape, _normalize_messages

from v41.plugin.api.body import Json
from v41.plugin.api.chat.conversation import normalize_messages
from v41.plugin.api.chat.spellings import Spellings

_TAGS = ("type", "role")  # their values choose an item's form
_CONTAINERS = (dict, list)
_EACH_SHAPE = 8  # more than one, as Pydantic chooses among a message's forms by how many fields they fill
_MOST_ITEMS = 1024
_LEVELS = 3  # of lists: messages, parts, and a result's parts. Each level walks all that is below it
_WORTH_SAMPLING = 1000  # items left out
_CALLS = TypeAdapter(list[ChatCompletionMessageToolCallUnionParam])
_ONLY_TEXT = _make_escape(None, "")

_Location = tuple[int | str, ...]


class _Sample(list[Any]):
    positions: list[int]  # in the whole list


def check_sample(body: Json, schema: type[BaseModel]) -> None:
    for name in ("system", "messages", "input"):
        if name in schema.model_fields and isinstance(body.get(name), list):
            sampler = _Sampler()
            sample: Json = {name: sampler.sample(body[name])}
            if sampler.left_out >= _WORTH_SAMPLING and (errors := _errors(sample, name, schema)):
                place, complaint = _likeliest(errors, sample)
                raise VLLMValidationError(f"{place} is malformed: {complaint.rstrip('.')}.", parameter=name)


class _Sampler:
    left_out = 0

    def sample(self, value: Any, levels: int = _LEVELS) -> Any:
        if type(value) is dict:
            return {key: self.sample(member, levels) for key, member in value.items()}
        if type(value) is not list or not levels:
            return value
        counts: dict[object, int] = {}
        positions = []
        for position, shape in enumerate(map(_shape, value)):
            counts[shape] = count = counts.get(shape, 0) + 1
            if count <= _EACH_SHAPE and not _is_hoisted(value[position]):
                positions.append(position)
                if len(positions) == _MOST_ITEMS:
                    break
        self.left_out += len(value) - len(positions)
        sample = _Sample(self.sample(value[position], levels - 1) for position in positions)
        sample.positions = positions
        return sample


def _is_hoisted(item: object) -> bool:
    """vLLM moves it from the input to the tools, which would shift the positions in its errors."""
    return isinstance(item, dict) and item.get("type") == "additional_tools"


def _shape(value: Any) -> object:
    if type(value) is list:
        return frozenset(map(_shape, value))
    if type(value) is not dict:
        return type(value)
    shape: list[object] = []
    for key, member in value.items():
        kind = type(member)
        shape += key, _shape(member) if kind in _CONTAINERS else member if key in _TAGS else kind
    return tuple(shape)


def _errors(sample: Json, name: str, schema: type[BaseModel]) -> list[ErrorDetails]:
    """Only those inside the list. Any other may come of what the sample leaves out."""
    try:
        request = schema.model_validate(_copy(sample))  # vLLM's validators change what they are given
    except ValidationError as failure:
        errors = failure.errors()
        if all(error["loc"] and isinstance(error["loc"][0], int) for error in errors):
            return _errors_in_calls(sample)
        return [error for error in errors if error["loc"][:1] == (name,)]
    except VLLMValidationError:
        return []
    for number, item in enumerate(getattr(request, name)):
        try:
            _read(item, name)
        except ValidationError as failure:
            part = "output" if "output" in sample[name][number] else "content"
            return _errors_under((name, number, part), failure)
        except (ValueError, VLLMValidationError) as failure:
            return [{"type": "value_error", "loc": (name, number), "msg": str(failure.args[0]), "input": None}]
        except (TypeError, KeyError, AttributeError):
            break  # with no words for the client; the route has its own answer to these
    return []


def _read(item: Any, name: str) -> None:
    """As far as the encoder. Pydantic checks some parts only as they are read, and lets any role through."""
    for message in construct_chat_messages_with_tool_call([item]) if name == "input" else [item]:
        if isinstance(message, dict):  # Anthropic's are models, and checked in full
            text = {key: value for key, value in message.items() if key != "tool_calls"}
            _normalize_messages(cast(Any, normalize_messages([text], [], Spellings())), _ONLY_TEXT, _ONLY_TEXT)


def _errors_in_calls(sample: Json) -> list[ErrorDetails]:
    """vLLM reads a Chat message's calls after it has validated the messages, so its errors name no message."""
    for number, message in enumerate(sample.get("messages", ())):
        if message["role"] == "assistant" and isinstance(calls := message.get("tool_calls"), list):
            try:
                _CALLS.validate_python(calls)
            except ValidationError as failure:
                return _errors_under(("messages", number, "tool_calls"), failure)
    return []


def _errors_under(place: _Location, failure: ValidationError) -> list[ErrorDetails]:
    return [{**error, "loc": (*place, *error["loc"])} for error in failure.errors()]


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy(member) for key, member in value.items()}
    return list(map(_copy, value)) if isinstance(value, list) else value


def _likeliest(errors: list[ErrorDetails], sample: Json) -> tuple[str, str]:
    """The place and the complaint of the deepest error, in a form that the item's tags allow if there is one."""
    mistagged = (e["loc"][:-1] for e in errors if e["type"] == "literal_error" and e["loc"][-1] in _TAGS)
    others = {form for form in mistagged if isinstance(form[-1], str)}  # after a number, the item has only one form
    meant = [e for e in errors if not any(e["loc"][: len(form)] == form for form in others)]
    steps, error = max(((_steps(e["loc"], sample), e) for e in meant or errors), key=lambda pair: len(pair[0]))
    missing = f".{error['loc'][-1]}" if error["type"] == "missing" else ""
    return "".join(steps).removeprefix(".") + missing, error["msg"]


def _steps(location: _Location, value: Any) -> list[str]:
    """In the whole body, and without the names of forms that Pydantic puts among them."""
    steps = []
    for step in location:
        if isinstance(value, list) and isinstance(step, int) and step < len(value):
            steps.append(f"[{value.positions[step] if isinstance(value, _Sample) else step}]")
            value = value[step]
        elif isinstance(value, dict) and step in value:
            steps.append(f".{step}")
            value = value[step]
    return steps
