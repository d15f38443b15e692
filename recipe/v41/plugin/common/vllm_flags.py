"""The names that vLLM knows us by, and its command line: what v41 sets, and what a user may add."""

import json
import re
from collections.abc import Sequence
from difflib import get_close_matches

from v41.errors import InputError
from v41.plugin.common.run_folder import RunFolder
from v41.settings.serve import ServeSettings, model_names

PLUGIN_NAME = "v41"
"""The name of each of our entry points."""

ARCHITECTURE = "V41ForCausalLM"
"""Our name for the architecture. DeepSeek's would bring in vLLM's own model code."""

MODEL_TYPE = "deepseek_v41"
"""Selects vLLM's config class, renderer of completions and reasoning parser."""

SPECULATIVE_METHOD = "v41_dspark"

SPECULATION = {"method": SPECULATIVE_METHOD, "num_speculative_tokens": 5}
"""vLLM's `--speculative-config` when there is a drafter."""


USER_FLAGS = frozenset(
    {
        *("--allow-credentials", "--allowed-headers", "--allowed-methods", "--allowed-origins"),
        *("--ssl-ca-certs", "--ssl-cert-reqs", "--ssl-certfile", "--ssl-ciphers", "--ssl-keyfile"),
        *("--enable-ssl-refresh", "--root-path", "--middleware", "--enable-request-id-headers"),
        *("--disable-fastapi-docs", "--h11-max-header-count", "--h11-max-incomplete-event-size"),
        *("--uvicorn-log-level", "--disable-uvicorn-access-log", "--disable-access-log-for-endpoints"),
        *("--enable-log-requests", "--enable-log-outputs", "--enable-log-deltas", "--max-log-len"),
        *("--disable-log-stats", "--log-error-stack", "--fail-on-environ-validation"),
        *("--stream-interval", "--sse-keep-alive-interval", "--enable-force-include-usage"),
        *("--enable-per-request-metrics", "--return-tokens-as-token-ids", "--response-role", "--max-logprobs"),
        *("--override-generation-config", "--default-chat-template-kwargs", "--reasoning-effort-map"),
        *("--structured-outputs-config", "--tool-strict-level", "--exclude-tools-when-tool-choice-none"),
    }
)
"""The flags that act in vLLM's HTTP server. The rest configure what v41 replaces, and would be ignored or break it."""

DRAIN_SECONDS = 5
"""How long open requests may go on after a stop signal."""

CLOSE_SECONDS = 25
"""How long the engine then has to finish its step, and to save its state."""

MAX_QUEUED_REPLIES = 1024
MAX_QUEUED_TOKENS = 16 << 20  # of prompts; each takes some tens of bytes in two processes

_FLAG = re.compile(r"--?[A-Za-z][\w-]*")  # ends before "=value" and ".key"


def check_user_flags(arguments: Sequence[str]) -> None:
    for flag in flag_names(arguments):
        if flag in USER_FLAGS or flag.replace("--no-", "--", 1) in USER_FLAGS:
            continue
        nearest = get_close_matches(flag, USER_FLAGS, n=1, cutoff=0.85)
        advice = f"Did you mean {nearest[0]}?" if nearest else f"These work: {', '.join(sorted(USER_FLAGS))}."
        raise InputError(f"The vLLM flag {flag} is not supported: v41 would ignore it or fail with it. {advice}")


def flag_names(arguments: Sequence[str]) -> list[str]:
    return [match[0].replace("_", "-") for match in map(_FLAG.match, arguments) if match]


def vllm_arguments(settings: ServeSettings, folder: RunFolder, worker_json: str) -> list[str]:
    """The command line for vLLM's server. The user's flags come last, and so win."""
    valued = {
        "--model": folder.model,
        "--host": settings.host,
        "--port": settings.port,
        "--tensor-parallel-size": settings.tp,
        "--max-model-len": settings.max_model_len,
        "--max-num-batched-tokens": max(min(settings.chunk, settings.max_model_len), settings.max_num_seqs),
        "--max-num-seqs": settings.max_num_seqs,
        "--scheduling-policy": "priority",
        "--max-num-queued-reqs": MAX_QUEUED_REPLIES,
        "--max-num-queued-tokens": MAX_QUEUED_TOKENS,
        "--max-logprobs": -1,  # up to the whole vocabulary
        "--shutdown-timeout": CLOSE_SECONDS,
        "--tokenizer-mode": MODEL_TYPE,
        "--reasoning-parser": MODEL_TYPE,
        "--additional-config": worker_json,
    }
    return [
        *(f"{flag}={value}" for flag, value in valued.items()),
        *("--served-model-name", *model_names(settings.served_model_name), "--enable-prompt-tokens-details"),
        *("--enforce-eager", "--no-async-scheduling", "--no-enable-prefix-caching"),
        *([f"--speculative-config={json.dumps(SPECULATION)}"] if settings.draft else []),
        *settings.vllm_args,
    ]
