"""The figures that we read from a server's JSON, vLLM's extras among them. The `openai` library checks none."""

from math import inf
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

# Servers that do not count tokens may give 0 or -1.
_Count = Annotated[int | None, AfterValidator(lambda count: count if count and count > 0 else None)]


class Candidate(BaseModel):
    token: str
    logprob: Annotated[float, BeforeValidator(lambda value: -inf if value is None else value)]  # JSON has no -inf


class ScoredToken(Candidate):
    top_logprobs: list[Candidate] | None = None


class PromptDetails(BaseModel):
    cached_tokens: int | None = None


class Usage(BaseModel):
    prompt_tokens: _Count = None
    completion_tokens: _Count = None
    prompt_tokens_details: PromptDetails | None = None


class ModelCard(BaseModel):
    id: str
    max_model_len: int | None = None
    input_modalities: list[str] | None = None

    @property
    def sees_images(self) -> bool | None:
        return None if self.input_modalities is None else "image" in self.input_modalities


class ModelList(BaseModel):
    data: list[ModelCard] = Field(min_length=1)


class Description(BaseModel):
    weights: str
    hardware: str
    full_size: bool


class DescribedStatus(BaseModel):
    server: Description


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
