"""Turning thinking on and off in a request's body."""

from v41.plugin.api.dialects.body import Json


def set_for_encoder(body: Json, name: str, value: object) -> None:
    """What the client has itself put in `chat_template_kwargs` stands."""
    if body.get("chat_template_kwargs") is None:
        body["chat_template_kwargs"] = {}
    if isinstance(body["chat_template_kwargs"], dict):
        body["chat_template_kwargs"].setdefault(name, value)


def asks_for_thinking(thinking: object) -> bool:
    """For a `thinking` field, as Anthropic and DeepSeek spell it."""
    return isinstance(thinking, dict) and thinking.get("type") in ("enabled", "adaptive")
