"""The server's way from a body to its prompt, without a server. vLLM must be importable."""

from argparse import Namespace

from tests.plugin.server.harness import MODEL
from v41.plugin.api.chat.prompt import render_prompt
from v41.plugin.api.chat.spellings import Spellings

FLAGS = Namespace(
    served_model_name=[MODEL],
    default_chat_template_kwargs=None,
    reasoning_effort_map=None,
    exclude_tools_when_tool_choice_none=False,
    enable_force_include_usage=False,
    sse_keep_alive_interval=0,
    response_role="assistant",
)


def dialect_of(api, **flags):
    from v41.plugin.api.dialects.chat_completions import ChatCompletions
    from v41.plugin.api.dialects.messages import Messages
    from v41.plugin.api.dialects.response_store import ResponseStore
    from v41.plugin.api.dialects.responses import Responses

    arguments = Namespace(**vars(FLAGS) | flags), {}
    if api == "responses":
        return Responses(ResponseStore(), *arguments)
    return {"chat": ChatCompletions, "messages": Messages}[api](*arguments)


def read(api, body, **flags):
    dialect = dialect_of(api, **flags)
    return dialect.read(dialect.take_fields(body))


def pieces_of(api, body, spellings=None, **flags):
    return render_prompt(read(api, body, **flags), spellings or Spellings())
