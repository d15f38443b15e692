"""`tool_choice: allowed_tools`, which vLLM refuses in a chat and ignores in a response.

The prompt lists every tool, so that the cache still matches, and the grammar allows only some.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest, ChatCompletionToolsParam
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.tool_parsers.utils import get_function_tools

from v41.plugin.api.template_kwargs import ALLOWED_TOOLS, bad_choice


@contextmanager
def only_allowed_tools(request: ChatCompletionRequest | ResponsesRequest) -> Iterator[bool]:
    """Within this, the request has only the tools that the reply may call. Yields whether it names them."""
    names = (request.chat_template_kwargs or {}).get(ALLOWED_TOOLS)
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
        raise bad_choice(f"names {unknown[0]!r}, which is not among the tools")
    allowed: Any = [by_name[name] for name in wanted]
    request.tools = allowed
    try:
        yield True
    finally:
        request.tools = listed
