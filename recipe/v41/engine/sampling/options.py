"""What a request may ask of the sampler, with vLLM's meanings, and why it may get no next token."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ThinkingBudget:
    """Close a thinking block by force once it holds `tokens` tokens."""

    tokens: int
    start_token: int
    end_token: int


@dataclass(frozen=True)
class RequiredAnswer:
    """For a prompt that ends inside thinking: the turn may not end before an answer has begun."""

    end_of_thinking: int
    end_of_turn: int


@dataclass(frozen=True)
class SamplingOptions:
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_tokens: tuple[int, ...] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()
    min_tokens: int = 0
    stop_tokens: tuple[int, ...] = ()  # banned until the reply has `min_tokens` tokens
    thinking_budget: ThinkingBudget | None = None
    required_answer: RequiredAnswer | None = None


class SamplingError(Exception):
    """No token may be drawn from this row of logits."""


class BrokenLogitsError(SamplingError):
    """The model's fault: it produced NaN or an infinity."""


class NoTokenAllowedError(SamplingError):
    """The request's fault: its constraints contradict each other."""
