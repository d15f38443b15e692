"""The fields that we read from a server's JSON. A reply that breaks these types is the server's fault, not a crash."""

from math import inf
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, JsonValue

# Servers that do not count tokens may give 0 or -1.
_Count = Annotated[int | None, AfterValidator(lambda count: count if count and count > 0 else None)]


class Candidate(BaseModel):
    token: str
    logprob: Annotated[float, BeforeValidator(lambda value: -inf if value is None else value)]  # JSON has no -inf


class ScoredToken(Candidate):
    top_logprobs: list[Candidate] | None = None


class Logprobs(BaseModel):
    content: list[ScoredToken] | None = None


class Function(BaseModel):
    name: str | None = None
    arguments: str | None = None


class ToolCallPart(BaseModel):
    index: int | None = None
    id: str | None = None
    function: Function | None = None


class Message(BaseModel):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # the name in older vLLM and in llama.cpp
    tool_calls: list[ToolCallPart] | None = None

    @property
    def thought(self) -> str:
        return self.reasoning or self.reasoning_content or ""


class Choice(BaseModel):
    message: Message | None = None
    delta: Message | None = None
    logprobs: Logprobs | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class PromptDetails(BaseModel):
    cached_tokens: int | None = None


class Usage(BaseModel):
    prompt_tokens: _Count = None
    completion_tokens: _Count = None
    prompt_tokens_details: PromptDetails | None = None


class ErrorDetails(BaseModel):
    message: str
    code: JsonValue = None  # an HTTP status in vLLM, and a word in OpenAI's own API


class Completion(BaseModel):
    """A whole reply, or one event of a stream."""

    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: ErrorDetails | str | None = None


class ModelCard(BaseModel):
    id: str
    max_model_len: int | None = None


class ModelList(BaseModel):
    data: list[ModelCard] = Field(min_length=1)


class TokenCount(BaseModel):
    count: int = Field(gt=0)


class TokenIds(BaseModel):
    tokens: list[int] = Field(min_length=1)


class PromptToken(BaseModel):
    logprob: float | None  # JSON has no NaN or infinity


class ScoredChoice(BaseModel):
    prompt_logprobs: list[dict[int, PromptToken] | None] | None = None


class ScoredPrompt(BaseModel):
    choices: list[ScoredChoice] = Field(min_length=1)
