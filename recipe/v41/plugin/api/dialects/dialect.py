"""The ways of one API. An instance serves one request."""

import uuid
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Mapping
from http import HTTPStatus
from typing import ClassVar

import orjson

from v41.plugin.api.errors import ApiError
from v41.plugin.api.fields import take_fields
from v41.plugin.api.protocol import ChatRequest, Delta, ImageParts, Json, Progress

END_OF_STREAM = b"data: [DONE]\n\n"

_ERROR_TYPES = {  # vLLM's
    HTTPStatus.BAD_REQUEST: "BadRequestError",
    HTTPStatus.NOT_FOUND: "NotFoundError",
    HTTPStatus.INTERNAL_SERVER_ERROR: "InternalServerError",
}


class Dialect:
    """As it stands, that of OpenAI's plain routes."""

    fields: ClassVar[frozenset[str]] = frozenset()  # those that the route reads

    def __init__(self, flags: Namespace, headers: Mapping[str, str]) -> None:
        """`flags` are those of vLLM's server."""
        self.flags = flags
        self.headers = headers
        self.model: str = flags.served_model_name[0]
        self.streams = False

    def take_fields(self, given: Json) -> Json:
        body = take_fields(given, self.fields)
        self.find_model(body.pop("model", self.model))
        self.streams = body.get("stream", False)
        return body

    def find_model(self, name: object) -> str:
        """The served name that is `name`, in any letter case."""
        names: list[str] = self.flags.served_model_name
        for served in names:
            if not name or str(name).casefold() == served.casefold():
                return served
        message = f"The model `{name}` does not exist. This server has {', '.join(names)}."
        raise ApiError(message, "model", HTTPStatus.NOT_FOUND)

    def error(self, error: ApiError) -> Json:
        kind = "invalid_request_error" if error.code else _ERROR_TYPES.get(error.status, error.status.phrase)
        code = error.code or error.status.value
        return {"error": {"message": error.message, "type": kind, "param": error.parameter, "code": code}}

    def refuses_in_a_stream(self, error: ApiError) -> bool:
        """Whether the client must hear of it in a stream, though none has begun."""
        return False

    def stream_error(self, error: ApiError) -> bytes:
        """The frames that end a stream."""
        return frame_of(self.error(error)) + END_OF_STREAM

    def heartbeat(self) -> bytes:
        """Events that change nothing in the reply. Comments would not do: clients' timers never see them."""
        raise NotImplementedError


class ChatDialect(Dialect, ABC):
    """An API that takes a conversation. It is given each delta, streamed or not, and returns the frames for it."""

    id_prefix: ClassVar[str]
    stores_replies: ClassVar[bool] = False
    progress: Progress
    images: ImageParts | None = None  # where `read` puts them. Without it they become placeholders

    @abstractmethod
    def read(self, body: Json) -> ChatRequest: ...

    def begin(self, progress: Progress) -> bytes:
        self.progress = progress
        return b""

    @abstractmethod
    def add(self, delta: Delta) -> bytes: ...

    @abstractmethod
    def end(self) -> bytes:
        """The last frames of a stream, or else the whole reply."""


def to_json(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_NON_STR_KEYS)


def frame_of(data: Json) -> bytes:
    return b"data: %s\n\n" % to_json(data)


def event_of(data: Json) -> bytes:
    return b"event: %s\n%s" % (data["type"].encode(), frame_of(data))


def new_call_id(position: int) -> str:
    """The library sorts the calls of a turn in Responses by their ids, so an id begins with its call's position."""
    return f"call_{position:03}_{uuid.uuid4().hex[:24]}"
