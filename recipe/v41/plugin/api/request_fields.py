"""What is refused in a request's body before vLLM reads it: fields that it would drop or act on without our sampler,
anything but text, and sizes that would tie the server up.
"""

import json
from collections.abc import Callable

from pydantic import BaseModel
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from v41.plugin.api.body import Json, objects
from v41.plugin.common.vllm_flags import MAX_QUEUED_REPLIES
from v41.plugin.core.sampling_fields import OPENAI_MAX_TOP_LOGPROBS
from v41.settings.machine import MIB

MAX_N = 128  # as in OpenAI's API
MAX_ITEMS = {"messages": 200_000, "input": 200_000, "tools": 4096}
MAX_SCHEMA_BYTES = {
    "tools": 8 * MIB,
    **dict.fromkeys(("response_format", "structured_outputs", "text", "output_config"), MIB // 4),
}
_LONGEST_REQUEST_ID = 256

_MEDIA = frozenset(
    {
        *("image", "image_url", "input_image", "image_embeds", "image_pil", "computer_screenshot"),
        *("audio_url", "input_audio", "audio_embeds", "video_url", "video_embeds", "prompt_embeds"),
        *("file", "input_file", "document", "search_result"),
    }
)
"""Types of content. A part without a type is known by having one of them as a key."""

_NO_BEAMS = "v41 has no beam search; use n for several samples"
_GUIDED = ("json", "regex", "choice", "grammar", "decoding_backend", "whitespace_pattern")

# By field: the value that asks for nothing, and the reason that the client is given for any other.
_REFUSED: dict[str, tuple[object, str]] = {
    "use_beam_search": (False, _NO_BEAMS),
    "length_penalty": (1, _NO_BEAMS),
    "best_of": (1, "use n, and choose among the replies"),
    "logits_processors": ([], "v41 runs no custom logits processors"),
    "kv_transfer_params": ({}, "v41 takes its prompts and its KV from no other server"),
    "previous_input_messages": ([], "send them in input"),
    **{f"guided_{kind}": (None, "use structured_outputs or response_format") for kind in _GUIDED},
}


def field_check(schema: type[BaseModel]) -> Callable[[Json], None]:
    """For the generating route whose body is a `schema`."""
    unread = set(SamplingParams.__struct_fields__) - set(schema.model_fields)
    refused = _REFUSED | dict.fromkeys(unread, (None, "this route does not take it"))

    def check(body: Json) -> None:
        check_conversation(body)
        check_prompt_list(body)
        _check_replies(body)
        _check_prompt(body.get("prompt"))
        if isinstance(biases := body.get("logit_bias"), dict) and any(isinstance(v, str) for v in biases.values()):
            # vLLM would read "nan" as a number, and clamp it to a ban.
            raise VLLMValidationError("The values of logit_bias must be numbers.", parameter="logit_bias")
        request_id = str(body.get("request_id"))
        if len(request_id) > _LONGEST_REQUEST_ID or not request_id.isprintable():  # it goes into the log
            raise VLLMValidationError(
                f"request_id must be at most {_LONGEST_REQUEST_ID} printable characters.", parameter="request_id"
            )
        for name, value in body.items():
            if name in refused and value not in (None, refused[name][0]):
                raise VLLMValidationError(f"{name} is not supported: {refused[name][1]}.", parameter=name)

    return check


def check_conversation(body: Json) -> None:
    for name, most in MAX_ITEMS.items():
        if isinstance(body.get(name), list) and len(body[name]) > most:
            raise VLLMValidationError(f"{name} may have {most} items at most.", parameter=name)
    for name, most in MAX_SCHEMA_BYTES.items():
        if name in body and len(json.dumps(body[name])) > most:
            raise VLLMValidationError(f"{name} is too large: it may take {most // 1024} KiB as JSON.", parameter=name)
    _check_roles(body.get("messages"))
    for name in ("system", "messages", "input"):
        _check_only_text(body.get(name), name)


def _check_roles(messages: object) -> None:
    """vLLM would make an error for each message and each form that a message can have."""
    for number, message in enumerate(messages if isinstance(messages, list) else ()):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise VLLMValidationError(f"messages[{number}] must be an object with a role.", parameter="messages")


def _check_prompt(prompt: object) -> None:
    """For one wrong id, vLLM would make an error for each of the others too, in each other form of a prompt."""
    if not isinstance(prompt, list) or all(isinstance(item, str) for item in prompt):
        return
    for tokens in prompt if all(isinstance(item, list) for item in prompt) else [prompt]:
        if not all(type(token) is int and token >= 0 for token in tokens):
            raise VLLMValidationError(
                "prompt must be text or token ids, which are whole numbers from 0 up, or a list of either kind.",
                parameter="prompt",
            )


def _check_only_text(parts: object, field: str) -> None:
    for part in objects(parts):
        kinds = [str(part["type"])] if "type" in part else [key for key, value in part.items() if value is not None]
        if media := _MEDIA.intersection(kinds):
            raise VLLMValidationError(
                # On the first four words, Claude Code takes the image out and goes on.
                f"Could not process {min(media)}: this model reads only text, and no images, audio or files.",
                parameter=field,
            )
        _check_only_text(part.get("content"), field)
        _check_only_text(part.get("output"), field)


def _check_replies(body: Json) -> None:
    n, prompts = body.get("n"), body.get("prompt")
    if n is None:
        n = 1
    if not isinstance(n, int | float) or not 1 <= n <= MAX_N:
        raise VLLMValidationError(f"n must be from 1 to {MAX_N}.", parameter="n")
    if _is_a_list_of_prompts(prompts) and n * len(body["prompt"]) > MAX_QUEUED_REPLIES:
        raise VLLMValidationError(f"A request may ask for {MAX_QUEUED_REPLIES} replies at most.", parameter="prompt")


def _is_a_list_of_prompts(prompt: object) -> bool:
    return isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)


def check_prompt_list(body: dict[str, object]) -> None:
    """vLLM shows us a list's prompts one at a time, so the limit on log-probabilities would not hold for their sum."""
    if _is_a_list_of_prompts(body.get("prompt")):
        for name in ("logprobs", "prompt_logprobs"):
            if isinstance(count := body.get(name), int | float) and not 0 <= count <= OPENAI_MAX_TOP_LOGPROBS:
                raise VLLMValidationError(
                    f"With several prompts, {name} may be 0 to {OPENAI_MAX_TOP_LOGPROBS}. For more, send them singly.",
                    parameter=name,
                )
