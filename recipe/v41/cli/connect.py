"""`v41 connect`."""

import json
import logging
import shlex
import sys
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from http import HTTPStatus
from http.client import HTTPException
from typing import Annotated

import typer

from v41.cli.options import ApiKeyOption, ConfigOption, PhaseOption, text_option
from v41.errors import InputError
from v41.settings.choices import Choices, gather
from v41.settings.serve import model_names

logger = logging.getLogger(__name__)

_KEY_VARIABLE = "VLLM_API_KEY"  # the printed settings name this variable, so the key is in no file
_TIMEOUT_SECONDS = 5
_LONGEST_REPLY = 32_000
_REQUEST_TIMEOUT_MS = 60 * 60 * 1000  # a full context takes minutes to read, and may wait behind another


class Client(StrEnum):
    claude = "claude"
    codex = "codex"
    opencode = "opencode"
    openai = "openai"


@dataclass(frozen=True)
class Served:
    url: str  # without /v1
    model: str
    context: int
    needs_key: bool
    sees_images: bool = False

    @property
    def longest_reply(self) -> int:
        """The most tokens in a reply. Clients keep this much of the context free."""
        return min(_LONGEST_REPLY, self.context // 4)


def connect(
    client: Annotated[
        Client, typer.Argument(metavar="CLIENT", help="claude, codex or opencode; or openai, for any other.")
    ],
    url: Annotated[
        str | None, text_option("URL", "The server, as the agent reaches it.", "where `v41 serve` listens")
    ] = None,
    api_key: ApiKeyOption = None,
    phase: PhaseOption = None,
    config: ConfigOption = None,
) -> None:
    """Print a coding agent's settings for this server."""
    choices = gather({"phase": phase, "api_key": api_key}, config)
    served = _describe(_base_url(url, choices), choices)
    settings, advice = _CLIENTS[client]
    print(settings(served))
    key = f" The agent reads the key from {_KEY_VARIABLE}." if served.needs_key else ""
    print(f"{advice}{key}", file=sys.stderr)


def _base_url(given: str | None, choices: Choices) -> str:
    from v41.checks.validate.client import server_root

    if given is not None:
        return server_root(given)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(choices["host"].value, choices["host"].value)
    return f"http://{f'[{host}]' if ':' in host else host}:{choices['port'].value}"


def _describe(url: str, choices: Choices) -> Served:
    key = choices["api_key"].value
    try:
        try:
            return _ask(url, None)
        except urllib.error.HTTPError as refusal:
            if refusal.code != HTTPStatus.UNAUTHORIZED or key is None:
                raise
            return _ask(url, key.get_secret_value())
    except OSError as error:
        if getattr(error, "code", None) == HTTPStatus.UNAUTHORIZED:
            raise InputError(f"{url} needs {'another' if key else 'its'} key; set {_KEY_VARIABLE}") from None
        name = model_names(choices["served_model_name"].value)[0]
        served = Served(url, name, choices["max_model_len"].value, key is not None)
        logger.warning(
            "%s is not serving (%s), so these settings assume %s with %d tokens and no images",
            *(url, getattr(error, "reason", error), served.model, served.context),
        )
        return served


def _ask(url: str, key: str | None) -> Served:
    request = urllib.request.Request(f"{url}/v1/models")
    if key is not None:
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(request, timeout=_TIMEOUT_SECONDS) as reply:
            model = json.load(reply)["data"][0]
        sees_images = "image" in model.get("input_modalities", ())
        return Served(url, str(model["id"]), int(model["max_model_len"]), key is not None, sees_images)
    except (ValueError, LookupError, TypeError, AttributeError, HTTPException):
        raise InputError(f"{url} answers, but not as a v41 server") from None


def _claude(served: Served) -> str:
    roles = ("MODEL", *(f"DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU")))
    variables = {
        "ANTHROPIC_BASE_URL": served.url,
        **{f"ANTHROPIC_{role}": served.model for role in roles},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": served.context,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": served.longest_reply,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": 1,
        "API_TIMEOUT_MS": _REQUEST_TIMEOUT_MS,
    }
    return _exports("ANTHROPIC_AUTH_TOKEN", variables)


def _openai(served: Served) -> str:
    url = f"{served.url}/v1"  # OpenAI's libraries read the first variable, and aider the second
    exports = _exports("OPENAI_API_KEY", {"OPENAI_BASE_URL": url, "OPENAI_API_BASE": url, "OPENAI_MODEL": served.model})
    return f"{exports}\n# Context: {served.context} tokens. Longest reply: {served.longest_reply} tokens."


def _exports(key_name: str, variables: Mapping[str, object]) -> str:
    # Without a key of some kind, Claude Code asks for a login, and OpenAI's libraries refuse to start.
    lines = [f'export {key_name}="${{{_KEY_VARIABLE}:-unused}}"']
    return "\n".join(lines + [f"export {name}={shlex.quote(str(value))}" for name, value in variables.items()])


def _codex(served: Served) -> str:
    top = {
        "model": served.model,
        "model_provider": "v41",
        "model_context_window": served.context,
        "model_auto_compact_token_limit": served.context - served.longest_reply,
        "show_raw_agent_reasoning": True,
        "web_search": "disabled",
    }
    provider = {"name": "v41", "base_url": f"{served.url}/v1", "wire_api": "responses"}
    if served.needs_key:
        provider["env_key"] = _KEY_VARIABLE
    tables = (
        _toml(top),
        f"[features]\n{_toml({'view_image': served.sees_images})}",
        f"[model_providers.v41]\n{_toml(provider)}",
    )
    return "\n\n".join(tables)


def _toml(table: Mapping[str, object]) -> str:
    return "\n".join(f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in table.items())


def _opencode(served: Served) -> str:
    model = {
        "name": served.model,
        "reasoning": True,
        "tool_call": True,
        "attachment": served.sees_images,
        "modalities": {"input": ["text", "image"] if served.sees_images else ["text"], "output": ["text"]},
        "limit": {"context": served.context, "output": served.longest_reply},
    }
    options = {"baseURL": f"{served.url}/v1", "timeout": _REQUEST_TIMEOUT_MS}
    if served.needs_key:
        options["apiKey"] = f"{{env:{_KEY_VARIABLE}}}"
    provider = {"npm": "@ai-sdk/openai-compatible", "name": "v41", "options": options, "models": {served.model: model}}
    name = f"v41/{served.model}"
    return json.dumps({"model": name, "small_model": name, "provider": {"v41": provider}}, indent=2)


_CLIENTS: dict[Client, tuple[Callable[[Served], str], str]] = {
    Client.claude: (
        _claude,
        'Run these lines in your shell, as with eval "$(v41 connect claude)". Then start `claude`.',
    ),
    Client.codex: (_codex, "Save this as ~/.codex/config.toml, or merge it in. Then start `codex`."),
    Client.opencode: (_opencode, "Save this as ~/.config/opencode/opencode.json. Then start `opencode`."),
    Client.openai: (_openai, 'Run these lines, as with eval "$(v41 connect openai)", or enter them in the client.'),
}
