"""What a task makes: a request and the right replies to it."""

from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Exchange:
    messages: list[Json]
    copies: list[str] = field(default_factory=list)
    """Texts that a reply takes from what was said to the model."""
    tools: list[Json] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    """Names of tools and parameters, which a call takes from the schemas."""
    filler: list[str] = field(default_factory=list)
    """Stretches of a prompt that no reply needs, however many there are."""


def user(text: str) -> Json:
    return {"role": "user", "content": text}


def assistant(thought: str, text: str) -> Json:
    return {"role": "assistant", "reasoning_content": thought, "content": text}
