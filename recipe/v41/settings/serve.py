"""The settings of `v41 serve`: as a user may leave them, and as the server gets them."""

import shlex
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from v41.settings.network import host_patterns
from v41.settings.switches import Switches
from v41.settings.values import (
    FractionOrAuto,
    OnOff,
    PathAutoOrNone,
    Secret,
    Size,
    SizeOrAuto,
    Text,
    TextOrTexts,
    UserPath,
    one_of,
    whole_number,
)

PHASES = (2, 3)
MAX_SEQUENCES = 8
MAX_CHUNK = 16_384
_MAX_PORT = 65_535


def _arguments(raw: object) -> object:
    if not isinstance(raw, str):
        return raw
    try:
        return shlex.split(raw)
    except ValueError:
        raise ValueError("a list, or a command line whose quotes are closed") from None


def model_names(served_model_name: str | tuple[str, ...]) -> tuple[str, ...]:
    """Replies carry the first."""
    return (served_model_name,) if isinstance(served_model_name, str) else served_model_name


_Count = Annotated[int, whole_number(1)]


class ServeOptions(BaseModel):
    """The options of `v41 serve`, each a flag and a config key. None and "auto" are left to be decided."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    phase: Annotated[Literal[2, 3], one_of(*PHASES)] = 3
    model: UserPath | None = None
    draft: PathAutoOrNone = "auto"
    mmproj: PathAutoOrNone = "auto"
    device: Annotated[Literal["auto", "cpu", "cuda"], one_of("auto", "cpu", "cuda")] = "auto"
    tp: _Count | None = None
    host: Text = "127.0.0.1"
    port: Annotated[int, whole_number(1, _MAX_PORT)] = 8000
    # Left out of every dump: those reach logs and command lines, and a masked key would be read back as the key.
    api_key: Secret | None = Field(default=None, exclude=True, repr=False)
    no_api_key: OnOff = False
    allowed_hosts: Annotated[tuple[str, ...], BeforeValidator(host_patterns)] = ()
    served_model_name: TextOrTexts = "deepseek-v4.1-flash"
    max_model_len: _Count | None = None
    chunk: Annotated[int, whole_number(1, MAX_CHUNK)] = 8192
    max_num_seqs: Annotated[int, whole_number(1, MAX_SEQUENCES)] | None = None
    offload: FractionOrAuto = "auto"
    state_dir: UserPath | None = None
    cache_ram: SizeOrAuto = "auto"
    engram_ram: SizeOrAuto = "auto"
    cache_disk: Size = 16 << 30
    record_trace: UserPath | None = None
    thinking: OnOff = True
    vllm_args: Annotated[tuple[str, ...], BeforeValidator(_arguments)] = Field(default=(), repr=False)
    switches: Switches = Switches()


class ServeSettings(ServeOptions):
    """The options with nothing left to decide. All but `api_key` survives a trip through JSON."""

    model: UserPath | None  # None only with `dummy`, and then means the release's shapes
    draft: PathAutoOrNone = None  # "auto" only with `dummy`, and then means a random drafter
    mmproj: PathAutoOrNone = None  # likewise
    dummy: bool = False
    device: Literal["cpu", "cuda"]
    tp: _Count
    max_model_len: _Count
    max_num_seqs: _Count = 1
    one_at_a_time: bool = False  # the user has chosen one slot, and not the plan, which follows the free memory
    state_dir: UserPath
