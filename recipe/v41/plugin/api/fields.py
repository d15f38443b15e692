"""The fate of each top-level field of a body: it is taken, taken under our name for it, refused, or logged."""

import logging
from collections.abc import Collection

import orjson
from vllm import envs
from vllm.sampling_params import SamplingParams

from v41.plugin.api.errors import ApiError
from v41.plugin.api.protocol import Json
from v41.settings.machine import MIB

logger = logging.getLogger(__name__)

MAX_N = 128  # as in OpenAI's API
MAX_ITEMS = {
    **dict.fromkeys(("messages", "input", "system"), 200_000),
    **dict.fromkeys(("tools", "functions"), 4096),
}
MAX_SCHEMA_BYTES = {
    **dict.fromkeys(("tools", "functions"), 8 * MIB),
    **dict.fromkeys(("response_format", "structured_outputs", "text", "output_config", "output_format"), MIB // 4),
}
_LONGEST_REQUEST_ID = 256
_MOST_LOGGED_NAMES = 256

_SYNONYMS = {
    "max_tokens": (
        *("max_completion_tokens", "max_output_tokens", "max_tokens"),
        *("max_new_tokens", "n_predict", "num_predict"),
    ),
    "stop": ("stop", "stop_sequences"),
    "repetition_penalty": ("repetition_penalty", "repeat_penalty"),
    "system": ("system", "instructions"),
}
"""By our name, the names that APIs give to the same value. Of several in one body, the first here counts."""

_UNLIMITED_IF_NEGATIVE = ("n_predict", "num_predict")  # llama.cpp's and Ollama's
_CONSTRAINTS = {"grammar": "grammar", "json_schema": "json"}  # llama.cpp's, by their names in `structured_outputs`

_EQUIVALENTS = (
    ("messages", "input", "prompt", "system", "previous_response_id", "conversation"),
    ("response_format", "text", "output_config", "output_format"),
    ("tools", "functions"),
    ("tool_choice", "function_call"),
)
"""Fields that serve one purpose in different forms. A route that is sent another's names its own."""

_NO_BEAMS = "v41 has no beam search; use n for several samples"
_NO_HOSTED_TOOLS = "v41 runs no tools itself; use tools, and run them in the client"
_NO_SUCH_SAMPLER = "use top_k, top_p, min_p and the penalties"
_GUIDED = ("json", "regex", "choice", "grammar", "decoding_backend", "whitespace_pattern")

# By field: the value that asks for nothing, and the reason that the client is given for any other.
_REFUSED: dict[str, tuple[object, str]] = {
    "use_beam_search": (False, _NO_BEAMS),
    "length_penalty": (1, _NO_BEAMS),
    "best_of": (1, "use n, and choose among the replies"),
    "logits_processors": (None, "v41 runs no custom logits processors"),
    "kv_transfer_params": (None, "v41 takes its prompts and its KV from no other server"),
    "ec_transfer_params": (None, "v41 takes no embeddings from another server"),
    "vllm_xargs": (None, "v41 runs no extensions of vLLM"),
    "prompt_embeds": (None, "send text or token ids in prompt"),
    "previous_input_messages": (None, "send them in input"),
    "conversation": (None, "use previous_response_id on /v1/responses, or send the whole history"),
    "background": (False, "use stream, which keeps the connection alive while a request waits"),
    "documents": (None, "send them as the text of a message"),
    "chat_template": (None, "send a prompt that you have rendered yourself to /v1/completions"),
    "audio": (None, "this model writes only text"),
    "modalities": (["text"], "this model writes only text"),
    "web_search_options": (None, _NO_HOSTED_TOOLS),
    "mcp_servers": (None, _NO_HOSTED_TOOLS),
    **dict.fromkeys(("typical_p", "tfs_z"), (1, _NO_SUCH_SAMPLER)),
    **dict.fromkeys(("mirostat", "top_a", "dry_multiplier", "xtc_probability"), (0, _NO_SUCH_SAMPLER)),
    **{f"guided_{kind}": (None, "use structured_outputs or response_format") for kind in _GUIDED},
}

_ITEM_TYPES: dict[str, tuple[set[type], str]] = {
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids", "logprob_token_ids", "tokens"), ({int}, "token ids")),
    "logit_bias": ({int, float}, "numbers"),  # vLLM would read "nan" as a number, and clamp it to a ban
    "bad_words": ({str}, "strings"),
    "stop": ({str}, "strings"),
}
"""Checked here, because pydantic would make an error for each of a million wrong items."""

_TYPES = {"structured_outputs": (dict, "an object"), "cache_salt": (str, "a string"), "stream": (bool, "true or false")}
"""These are used before pydantic has seen them."""

_logged_names: set[str] = set()


def take_fields(given: Json, taken: Collection[str]) -> Json:
    """The fields of a body that its route reads, which are `taken`, under our names.

    Only `max_tokens` can be None, which asks for no limit.
    """
    body = {name: value for name, value in given.items() if value is not None}
    _rename(body)
    for name in list(body):
        if name in _REFUSED and body[name] not in (_REFUSED[name][0], [], {}):
            raise ApiError(f"{name} is not supported: {_REFUSED[name][1]}.", name)
        if name not in taken:
            _leave_out(name, body.pop(name), taken)
    _check_sizes(body)
    _check_values(body)
    return body


def log_ignored(name: str) -> None:
    name = ascii(name[:64])
    if name not in _logged_names and len(_logged_names) < _MOST_LOGGED_NAMES:
        _logged_names.add(name)
        logger.info("A request has the field %s, which v41 ignores. This is said once.", name)


def _rename(body: Json) -> None:
    for name in _UNLIMITED_IF_NEGATIVE:
        if type(body.get(name)) is int and body[name] < 0:
            body[name] = None
    for ours, names in _SYNONYMS.items():
        if values := [body.pop(name) for name in names if name in body]:
            body[ours] = values[0]
    for name, kind in _CONSTRAINTS.items():
        if constraint := body.pop(name, None):
            if "structured_outputs" in body:
                raise ApiError(f"{name} cannot be combined with another constraint; use structured_outputs.", name)
            body["structured_outputs"] = {kind: constraint}


def _leave_out(name: str, value: object, taken: Collection[str]) -> None:
    if name in _REFUSED or value in ([], {}, "") or (name, value) == ("n", 1):
        return
    equivalents = next((group for group in _EQUIVALENTS if name in group), ())
    if ours := next((other for other in equivalents if other in taken), None):
        raise ApiError(f"{name} is not supported: on this route, use {ours}.", name)
    if equivalents or name in SamplingParams.__struct_fields__:
        raise ApiError(f"{name} is not supported: this route does not take it.", name)
    log_ignored(name)


def _check_sizes(body: Json) -> None:
    for name, most in (MAX_ITEMS | {"stop": envs.VLLM_MAX_STOP_STRINGS}).items():
        if isinstance(body.get(name), list) and len(body[name]) > most:
            raise ApiError(f"{name} may have {most} items at most.", name)
    for name, most in MAX_SCHEMA_BYTES.items():
        if name in body and len(orjson.dumps(body[name])) > most:
            raise ApiError(f"{name} is too large: it may take {most // 1024} KiB as JSON.", name)


def _check_values(body: Json) -> None:
    if isinstance(body.get("stop"), str):
        body["stop"] = [body["stop"]]
    for name, (types, words) in _ITEM_TYPES.items():
        items = body.get(name, [])
        if not isinstance(items, list | dict):
            raise ApiError(f"{name} must hold {words}.", name)
        if not all(type(item) in types for item in (items.values() if isinstance(items, dict) else items)):
            raise ApiError(f"{name} must hold only {words}.", name)
    if isinstance(body.get("stop"), dict) or "" in body.get("stop", ()):
        raise ApiError("stop must be a string or a list of strings, and none may be empty.", "stop")
    for name, (kind, words) in _TYPES.items():
        if name in body and not isinstance(body[name], kind):
            raise ApiError(f"{name} must be {words}.", name)
    if not isinstance(body.get("n", 1), int | float) or not 1 <= body.get("n", 1) <= MAX_N:
        raise ApiError(f"n must be from 1 to {MAX_N}.", "n")
    request_id = str(body.get("request_id"))
    if len(request_id) > _LONGEST_REQUEST_ID or not request_id.isprintable():  # it goes into the log
        raise ApiError(f"request_id must be at most {_LONGEST_REQUEST_ID} printable characters.", "request_id")
