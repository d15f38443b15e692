"""A request's failure, before it is put in its API's words."""

from http import HTTPStatus

_LONGEST_MESSAGE = 1000  # characters; a message may quote the request


class ApiError(Exception):
    def __init__(
        self, message: str, parameter: str | None = None, status: int = HTTPStatus.BAD_REQUEST, code: str | None = None
    ) -> None:
        half = _LONGEST_MESSAGE // 2
        self.message = message if len(message) <= _LONGEST_MESSAGE else f"{message[:half]} … {message[-half:]}"
        super().__init__(self.message)
        self.parameter = parameter
        self.status = HTTPStatus(status)
        self.code = code


class PromptTooLongError(ApiError):
    """Each API has its own form for this, on which its clients compact the conversation."""

    def __init__(self, tokens: int, context: int, is_estimate: bool = False) -> None:
        super().__init__(
            f"This model's maximum context length is {context} tokens. However, your prompt contains "
            f"{'about ' * is_estimate}{tokens} input tokens, which leaves no room for a reply. "
            "Please reduce the length of the input prompt.",
            "input_tokens",
            code="context_length_exceeded",
        )
        self.tokens = tokens
        self.context = context


class BrokenReplyError(ApiError):
    """A server error, because agents answer one by asking again, and the next sample is likely to be sound."""

    def __init__(self, summary: str, detail: str = "") -> None:
        message = f"{summary}: {detail}" if detail else summary
        super().__init__(f"{message}. Asking again may help.", status=HTTPStatus.INTERNAL_SERVER_ERROR)
        self.summary = summary  # for the log, as the detail may quote the reply
