"""What the server prints once it is ready: where it is, what it holds, and a request to try."""

import json
import shlex

from v41.engine.plan import Plan
from v41.plugin.vllm_flags import flag_names
from v41.settings.serve import ServeSettings

_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_TRIAL_TOKENS = 64
_DUMMY_NOTE = "Its weights are random, so its text is nonsense. `v41 validate ttft decode turns` measures its speed.\n"


def greeting(settings: ServeSettings, plan: Plan) -> str:
    """The request can be pasted into a shell on this machine. It takes the key from VLLM_API_KEY."""
    body = {
        "model": settings.served_model_name,
        "messages": [{"role": "user", "content": "Hello"}],
        "max_tokens": _TRIAL_TOKENS,
    }
    url = _url(settings, _LOOPBACK_FOR_WILDCARD.get(settings.host, settings.host))
    key = "" if settings.api_key is None else ' -H "Authorization: Bearer $VLLM_API_KEY"'
    return (
        f"v41 is serving {settings.served_model_name} at {_url(settings, settings.host)}\n"
        f"Plan: {plan.summary()}.\n"
        f"{_DUMMY_NOTE if settings.dummy else ''}"
        f"Try: curl {shlex.quote(f'{url}/chat/completions')}{key} -H 'Content-Type: application/json' "
        f"-d {shlex.quote(json.dumps(body))}"
    )


def _url(settings: ServeSettings, host: str) -> str:
    scheme = "https" if "--ssl-certfile" in flag_names(settings.vllm_args) else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{settings.port}/v1"
