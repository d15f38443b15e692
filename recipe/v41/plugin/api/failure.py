"""A request's failure, before it is put in its API's words."""

import re
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

_TOO_LONG = re.compile(r"This model's maximum context length is (\d+) tokens\. However, your prompt contains \D*(\d+)")


@dataclass(eq=False)
class Failure(Exception):
    message: str
    status: int = HTTPStatus.BAD_REQUEST
    parameter: str | None = None
    kind: str | None = None  # vLLM's name for it

    @staticmethod
    def from_vllm(error: dict[str, Any], status: int) -> "Failure":
        """From the `error` member of a reply in either OpenAI's form or Anthropic's."""
        if status == HTTPStatus.SERVICE_UNAVAILABLE:  # vLLM's answer to either limit on the queue
            return Failure("The queue is full. Try again later.", HTTPStatus.TOO_MANY_REQUESTS)
        return Failure(error["message"], status, error.get("param"), error.get("type"))

    @property
    def overflow(self) -> tuple[int, int] | None:
        """The prompt's length and the context's, if the one is too long for the other."""
        match = _TOO_LONG.match(self.message)
        return None if match is None else (int(match[2]), int(match[1]))
