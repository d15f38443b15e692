"""Options that several commands take. Settings stay text here, so that they are parsed as in a config file."""

from pathlib import Path
from typing import Annotated

import typer
from pydantic import SecretStr

from v41.settings.environment import variable
from v41.settings.serve import MAX_CHUNK, MAX_SEQUENCES, ServeOptions
from v41.settings.values import parse_field

DEFAULT = ServeOptions()

PhaseOption = Annotated[
    str | None,
    typer.Option(
        "--phase", metavar="2|3", help="2: 16K tokens. 3, the default: 512K tokens, prefix cache, thinking on."
    ),
]
ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="A YAML file of settings. Flags and the environment override it."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
DEFAULT_URL = f"http://{DEFAULT.host}:{DEFAULT.port}"
DEFAULT_TIMEOUT_SECONDS = 1800
EXIT_INTERRUPTED = 130

UrlOption = Annotated[str, typer.Option("--url", metavar="URL", help="The server, with or without /v1.")]
ApiKeyOption = Annotated[
    str | None, typer.Option("--api-key", metavar="KEY", help="The server's key. Default: VLLM_API_KEY.")
]
ModelNameOption = Annotated[
    str | None, typer.Option("--model", metavar="NAME", help="The model's name. Default: the server's first.")
]
TimeoutOption = Annotated[
    int,
    typer.Option("--timeout", metavar="S", min=1, max=10**6, help="Fail a request after this long without a token."),
]


def text_option(metavar: str, meaning: str, default: object = None) -> object:
    # The default is only shown: a flag left out must stay None, or it would override the config file.
    return typer.Option(metavar=metavar, help=meaning if default is None else f"{meaning} Default: {default}.")


TpOption = Annotated[str | None, text_option("N", "Tensor-parallel ranks.", "the GPUs present, or 1 on a CPU")]
MaxModelLenOption = Annotated[
    str | None, text_option("TOKENS", "The longest prompt and reply together, such as 128K.", "the phase's")
]
ChunkOption = Annotated[
    str | None,
    text_option("TOKENS", f"Prompt tokens in one pass, up to {MAX_CHUNK}.", f"{DEFAULT.chunk}, or what fits"),
]
MaxNumSeqsOption = Annotated[
    str | None, text_option("N", f"Requests that run at once, up to {MAX_SEQUENCES}.", "4, or fewer if they do not fit")
]
DraftOption = Annotated[
    str | None,
    text_option("PATH|none", "The DSpark drafter's GGUF, or its shards' folder.", "the one beside the model"),
]
MmprojOption = Annotated[
    str | None, text_option("PATH|none", "The projector's GGUF, which lets the model see.", "the one beside the model")
]
CacheRamOption = Annotated[
    str | None,
    text_option("SIZE|auto", "RAM for earlier conversations, such as 4GiB.", "auto, from what is left"),
]
EngramRamOption = Annotated[
    str | None,
    text_option("SIZE|auto", "RAM for the Engram table, to spare the disk.", "auto, from what is left"),
]
StateDirOption = Annotated[
    str | None, text_option("DIR", "Where conversations and the hot-expert profile are kept.", "$XDG_STATE_HOME/v41")
]
OffloadOption = Annotated[
    str | None,
    text_option("FRACTION|auto", "The share of routed experts kept off the GPUs.", "auto, the least that fits"),
]


def api_key(flag: str | None) -> SecretStr | None:
    name, raw = ("VLLM_API_KEY", variable("VLLM_API_KEY")) if flag is None else ("--api-key", flag)
    key = None if raw is None else parse_field(ServeOptions, "api_key", raw, name)
    return key if isinstance(key, SecretStr) else None
