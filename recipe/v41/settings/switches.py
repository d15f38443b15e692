"""The switch table. `vllm.envs`, `v41 switches` and docs/switches.md are all made from it."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Self

from pydantic import BaseModel, ConfigDict, Field

from v41.settings.environment import names_with_prefix, variable
from v41.settings.values import OnOff, nearest, parse_field

logger = logging.getLogger(__name__)

PREFIX = "VLLM_V41_"


class Switches(BaseModel):
    """A field is a switch: `OnOff`, or `Annotated[int, whole_number(...)]`.

    A phase that wants another default says so under `switches:` in its file in configs/.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    decoder_skip: OnOff = Field(
        default=True,
        description="In a prefill, run the decoder layers only on the tokens that can affect what follows. "
        "0 runs every layer on every token.",
    )
    cuda_graphs: OnOff = Field(
        default=True,
        description="Replay each decode step as one CUDA graph. 0 launches its kernels one by one. No effect on a CPU.",
    )

    @classmethod
    def from_envs(cls, envs: object) -> Self:
        """Reads the switches back from `vllm.envs`, once `env_readers()` is registered there."""
        return cls.model_validate({name: getattr(envs, variable_name(name)) for name in cls.model_fields})

    def to_environ(self) -> dict[str, str]:
        """Every switch as a variable, so that workers see what the config file and the phase chose too."""
        return {variable_name(name): str(int(value)) for name, value in self}


def variable_name(switch: str) -> str:
    return PREFIX + switch.upper()


def env_readers() -> dict[str, Callable[[], object]]:
    """Entries for `vllm.envs.environment_variables`."""
    return {variable_name(name): partial(_read, name) for name in Switches.model_fields}


def warn_of_unknown_variables() -> None:
    for name in names_with_prefix(PREFIX):
        if name not in env_readers():
            meant = nearest(name.removeprefix(PREFIX).lower(), Switches.model_fields)
            logger.warning("%s is not a switch and has no effect; the nearest is %s", name, variable_name(meant))


def _read(switch: str) -> object:
    name = variable_name(switch)
    raw = variable(name)
    return Switches.model_fields[switch].default if raw is None else parse_field(Switches, switch, raw, name)
