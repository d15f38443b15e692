"""`tool_choice: allowed_tools`, which vLLM refuses in a chat and ignores in a response.

The prompt lists every tool, so that the cache still matches, and the grammar allows only some.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest, ChatCompletionToolsParam
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.exceptions import VLLMValidationError
from vllm.tool_parsers.utils import get_function_tools

from v41.plugin.api.dialects.body import Json
from v41.plugin.api.dialects.thinking import set_for_encoder

_NAMES = "v41_allowed_tools"
"""In `chat_template_kwargs`, which both routes hand on."""


def is_allowed_tools(choice: object) -> bool:
    return isinstance(choice, dict) and choice.get("type") == "allowed_tools"


def allow_only(body: Json, mode: object, names: list[object]) -> None:
    if mode not in ("auto", "required") or not names or not all(isinstance(name, str) for name in names):
        raise _refusal("needs the mode auto or required, and at least one tool, each with its name")
    body["tool_choice"] = mode
    set_for_encoder(body, _NAMES, names)


@contextmanager
def only_allowed_tools(request: ChatCompletionRequest | ResponsesRequest) -> Iterator[bool]:
    """Within this, the request has only the tools that the reply may call. Yields whether it names them."""
    names = (request.chat_template_kwargs or {}).get(_NAMES)
    if not isinstance(names, list):
        yield False
        return
    listed: Any = request.tools
    by_name = {
        tool.function.name if isinstance(tool, ChatCompletionToolsParam) else tool.name: tool
        for tool in get_function_tools(listed or [])
    }
    wanted = dict.fromkeys(map(str, names))
    if unknown := [name for name in wanted if name not in by_name]:
        raise _refusal(f"names {unknown[0]!r}, which is not among the tools")
    allowed: Any = [by_name[name] for name in wanted]
    request.tools = allowed
    try:
        yield True
    finally:
        request.tools = listed


def _refusal(cause: str) -> VLLMValidationError:
    return VLLMValidationError(f"A tool_choice of the type allowed_tools {cause}.", parameter="tool_choice")
