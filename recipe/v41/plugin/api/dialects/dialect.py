"""The ways of one API. An instance serves one request. The base class has those of OpenAI's plain routes."""

import json
from http import HTTPStatus
from typing import ClassVar

from pydantic import BaseModel

from v41.plugin.api.body import Json
from v41.plugin.api.failure import Failure

CONTEXT_CODE = "context_length_exceeded"  # OpenAI's, on which its clients compact


class Dialect:
    generates: ClassVar[bool] = False
    schema: ClassVar[type[BaseModel] | None] = None  # vLLM's, of a body with a conversation

    def __init__(self, model: str, context: int) -> None:
        self.model = model
        self.context = context
        self.wants_stream = False
        self.is_thinking = False  # whether the reply begins so; known once the request is admitted

    def adapt(self, body: Json) -> None:
        """Put the request in words that vLLM knows. Whatever is malformed is left for vLLM to refuse."""

    def reply(self, data: bytes) -> bytes:
        """A reply that is not streamed."""
        return data

    def error(self, failure: Failure) -> Json:
        kind = failure.kind or HTTPStatus(failure.status).phrase
        error: Json = {"message": failure.message, "type": kind, "param": failure.parameter, "code": failure.status}
        if failure.overflow:
            error |= {"type": "invalid_request_error", "code": CONTEXT_CODE}
        return {"error": error}

    def refuses_in_a_stream(self, failure: Failure) -> bool:
        """Whether the client must hear of it in a stream, though none has begun."""
        return False

    def failure_in(self, frame: str) -> Failure | None:
        """What went wrong, if this frame of vLLM's stream is an error."""
        if not frame.startswith('data: {"error"'):
            return None
        error = data_of(frame)["error"]
        return Failure.from_vllm(error, error["code"])

    def pass_on(self, frame: str) -> str:
        """What the client gets for a frame of vLLM's stream."""
        return frame

    def heartbeat(self, request_id: str) -> str:
        """Events that change nothing in the reply. Comments would not do: clients' timers never see them."""
        raise NotImplementedError

    def stream_failure(self, failure: Failure) -> str:
        """The frames that end a stream."""
        return f"{frame_of(self.error(failure))}data: [DONE]\n\n"


def data_of(frame: str) -> Json:
    data: Json = json.loads(frame.partition("data: ")[2])
    return data


def frame_of(data: Json) -> str:
    return f"data: {json.dumps(data, ensure_ascii=False, separators=(',', ':'))}\n\n"


def event_of(data: Json) -> str:
    return f"event: {data['type']}\n{frame_of(data)}"
