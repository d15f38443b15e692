"""Fields of a request's body that vLLM would drop, or act on without our sampler, before SamplingParams exists."""

from collections.abc import Awaitable, Callable

from pydantic import BaseModel
from starlette.requests import Request
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from v41.plugin.sampling_fields import OPENAI_MAX_TOP_LOGPROBS

_NO_BEAMS = "v41 has no beam search; use n for several samples"
_GUIDED = ("json", "regex", "choice", "grammar", "decoding_backend", "whitespace_pattern")

# By field: the value that asks for nothing, and the reason that the client is given for any other.
_REFUSED: dict[str, tuple[object, str]] = {
    "use_beam_search": (False, _NO_BEAMS),
    "length_penalty": (1, _NO_BEAMS),
    "best_of": (1, "use n, and choose among the replies"),
    "logits_processors": ([], "v41 runs no custom logits processors"),
    **{f"guided_{kind}": (None, "use structured_outputs or response_format") for kind in _GUIDED},
}


def field_check(schema: type[BaseModel]) -> Callable[[Request], Awaitable[None]]:
    """A FastAPI dependency for the route whose body is a `schema`."""
    unread = set(SamplingParams.__struct_fields__) - set(schema.model_fields)
    refused = _REFUSED | dict.fromkeys(unread, (None, "this route does not take it"))

    async def check(request: Request) -> None:
        try:
            body = await request.json()  # FastAPI has parsed it, and Starlette has kept the result
        except ValueError:
            return  # vLLM's own validation says what is wrong with it
        if not isinstance(body, dict):
            return
        check_prompt_list(body)
        for name, value in body.items():
            if name in refused and value not in (None, refused[name][0]):
                raise VLLMValidationError(f"{name} is not supported: {refused[name][1]}.", parameter=name)

    return check


def check_prompt_list(body: dict[str, object]) -> None:
    """vLLM shows us a list's prompts one at a time, so the limit on log-probabilities would not hold for their sum."""
    prompts = body.get("prompt")
    if isinstance(prompts, list) and len(prompts) > 1 and not isinstance(prompts[0], int):
        for name in ("logprobs", "prompt_logprobs"):
            if isinstance(count := body.get(name), int | float) and not 0 <= count <= OPENAI_MAX_TOP_LOGPROBS:
                raise VLLMValidationError(
                    f"With several prompts, {name} may be 0 to {OPENAI_MAX_TOP_LOGPROBS}. For more, send them singly.",
                    parameter=name,
                )
