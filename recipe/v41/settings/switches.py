"""The switch table. `vllm.envs`, `v41 switches` and docs/switches.md are all made from it."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field

from v41.settings.environment import names_with_prefix, variable
from v41.settings.values import OnOff, nearest, parse_field, whole_number

logger = logging.getLogger(__name__)

PREFIX = "VLLM_V41_"


class Switches(BaseModel):
    """Every switch, as a field of the type `OnOff` or `Annotated[int, whole_number(...)]`.

    A phase that wants another default says so under `switches:` in its file in configs/.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    hc_window: Annotated[int, whole_number(0)] = Field(
        default=1024,
        description="G1: tokens in a tile of the residual-stream update after the experts, "
        "unless the chunk is sharded. 0 is the whole chunk.",
    )
    empty_cache_tokens: Annotated[int, whole_number(0)] = Field(
        default=2048,
        description="G1: release torch's cached GPU blocks before a pass of this many tokens or more. 0 never does.",
    )
    stage_ring: OnOff = Field(
        default=True,
        description="G2: in a prefill, copy cold experts ahead, across tiles and layers. "
        "0 copies a tile's experts when it needs them.",
    )
    stage_slots: Annotated[int, whole_number(1)] = Field(
        default=128, description="G2: how many experts the staging ring holds."
    )
    down_rows: OnOff = Field(
        default=True,
        description="G3: split the experts' `down` over the ranks by output rows. "
        "0 splits it by input, which duplicates boundary blocks and needs no gather.",
    )
    window_ring: OnOff = Field(
        default=True,
        description="G4: keep each layer's window in a ring of 256 rows. "
        "0 keeps every row, at 40 KiB of GPU memory for each token of context.",
    )
    packed_kv: OnOff = Field(
        default=True,
        description="G4: keep global rows as 4-bit codes, with older latents in RAM. 0 keeps all as FP16 on the GPU.",
    )
    kv_hot_positions: Annotated[int, whole_number(256)] = Field(
        default=32768,
        description="G4: the newest positions whose packed latents stay on the GPU. "
        "A cache of the same size holds older ones.",
    )
    engram_readers: Annotated[int, whole_number(1, 1024)] = Field(
        default=64, description="G5: Engram reads in flight on the machine."
    )
    index_tile_mb: Annotated[int, whole_number(1, 4096)] = Field(
        default=32, description="G5: MiB of scratch for index scores. A deeper context has fewer tokens in a tile."
    )
    act_programs: Annotated[int, whole_number(1, 65535)] = Field(
        default=640,
        description="G5: blocks in the persistent grid of the activation kernel. "
        "The default fills a V100's 80 multiprocessors.",
    )
    routed_prefill_max: Annotated[int, whole_number(0)] = Field(
        default=1536,
        description="G6: a layer with at most this many tokens stages only the experts that they route to.",
    )
    session_prefix: OnOff = Field(
        default=True, description="G7: the prefix cache, which keeps conversations so that none is read twice."
    )
    lend_workspace: OnOff = Field(
        default=True,
        description="A prefill borrows its workspace from expert slots and gives it back. "
        "0 sets it aside for good, so fewer experts are resident.",
    )
    peer_comm: OnOff = Field(
        default=True,
        description="Decode steps reduce and gather through peer memory. 0 uses NCCL. No effect on a CPU.",
    )
    shard_tokens: Annotated[int, whole_number(0, 2049)] = Field(
        default=2049,
        description="In a chunk of this many tokens or more, each rank keeps the residual stream of only its share, "
        "and collectives run beside the kernels. 0 never shards.",
    )
    cublas: OnOff = Field(
        default=True,
        description="Dense products of 1,024 tokens or more dequantise their weights and call cuBLAS. "
        "0 uses v41's own kernels. No effect on a CPU.",
    )
    decoder_skip: OnOff = Field(
        default=True,
        description="In a prefill, run the decoder layers only on the tokens that can affect what follows. "
        "0 runs every layer on every token.",
    )
    adaptive_verify: OnOff = Field(
        default=True,
        description="Verify only as many drafts as are worth their time. 0 always verifies all of them.",
    )
    cuda_graphs: OnOff = Field(
        default=True,
        description="Replay each decode step as one CUDA graph, and in a short chunk play back one layer's launches "
        "for the next. 0 makes every launch from the model's code. No effect on a CPU.",
    )
    spin_waits: OnOff = Field(
        default=True,
        description="Threads spin while they wait for a GPU or for each other. 0 makes them sleep, which `serve` "
        "chooses when it has too few CPUs or too small a CPU quota. No effect on a CPU.",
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
