"""What a dialect tells the renderer through a request's `chat_template_kwargs`."""

from vllm.exceptions import VLLMValidationError

from v41.plugin.api.body import Json

CONTINUE_REPLY = "continue_final_message"
"""In `chat_template_kwargs`, the only field that vLLM's Messages route hands on. vLLM itself overrules it there."""

ALLOWED_TOOLS = "v41_allowed_tools"
"""In `chat_template_kwargs`, which both routes hand on."""


def is_allowed_tools(choice: object) -> bool:
    return isinstance(choice, dict) and choice.get("type") == "allowed_tools"


def allow_only(body: Json, mode: object, names: list[object]) -> None:
    if mode not in ("auto", "required") or not names or not all(isinstance(name, str) for name in names):
        raise bad_choice("needs the mode auto or required, and at least one tool, each with its name")
    body["tool_choice"] = mode
    set_for_encoder(body, ALLOWED_TOOLS, names)


def bad_choice(cause: str) -> VLLMValidationError:
    return VLLMValidationError(f"A tool_choice of the type allowed_tools {cause}.", parameter="tool_choice")


def set_for_encoder(body: Json, name: str, value: object) -> None:
    """What the client has itself put in `chat_template_kwargs` stands."""
    if body.get("chat_template_kwargs") is None:
        body["chat_template_kwargs"] = {}
    if isinstance(body["chat_template_kwargs"], dict):
        body["chat_template_kwargs"].setdefault(name, value)


def asks_for_thinking(thinking: object) -> bool:
    """For a `thinking` field, as Anthropic and DeepSeek spell it."""
    return isinstance(thinking, dict) and thinking.get("type") in ("enabled", "adaptive")
