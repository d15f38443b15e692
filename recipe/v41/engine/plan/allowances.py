"""The parts of the memory plan that are worked out from shapes or estimated, as no pass allocates them."""

from v41.checkpoint.geometry import STREAMS, Geometry
from v41.comm.nccl import channel_bytes
from v41.ops.operands import SEQUENCE_ROWS
from v41.settings.machine import MIB

_FP32_BYTES = 4

CONTEXT_BYTES = 720 * MIB
"""The CUDA context, loaded kernels and NCCL's buffers: an estimate, which a rank replaces by what it measures."""

_RANKS_IN_CONTEXT_BYTES = 4  # that estimate includes NCCL's buffers for so many

GRAPH_BYTES = 64 * MIB
"""Memory taken after a rank has measured its card: the graphs, torch's own kernels, and its allocator's rounding."""

SLOT_GRAPH_BYTES = 8 * MIB
"""For the six graphs that each sequence slot after the first adds. The full-size tests hold both to a real card."""

SCRATCH_BYTES = 128 * MIB
"""What torch allocates for a moment: a batch of weights on its way in, or the log-probabilities of a prompt.

On a single card, cuBLAS's warm-up takes 22 MiB of the margin too.
"""

MARGIN_BYTES = 256 * MIB
"""The memory that the plan leaves free on a card."""

PINNED_BYTES_PER_TABLE_BYTE = 512
"""A card maps pinned host memory with 8 bytes of its own memory for each page of 4 KiB."""

SYSTEM_BYTES = 2048 * MIB
"""RAM that the plan leaves to the system, as far as the sizes are its own to choose."""

RANK_PROCESS_BYTES = 900 * MIB
"""Python, torch and CUDA's libraries in one rank, as the rehearsal showed them on an H100 host."""

_FRONT_END_BYTES = 2048 * MIB  # the launcher, the API server and vLLM's engine core
_GPU_WORKER_BYTES = 1150 * MIB  # vLLM, NCCL and the start-up check's libraries, in each rank


def context_bytes(world_size: int) -> int:
    return CONTEXT_BYTES + max(0, channel_bytes(world_size) - channel_bytes(_RANKS_IN_CONTEXT_BYTES))


def graph_bytes(sequences: int) -> int:
    return GRAPH_BYTES + (sequences - 1) * SLOT_GRAPH_BYTES


def server_bytes(world_size: int, on_gpus: bool) -> int:
    """What serving adds to the ranks' bare processes: an estimate."""
    return _FRONT_END_BYTES + (world_size * _GPU_WORKER_BYTES if on_gpus else 0)


def decode_message_bytes(geometry: Geometry, world_size: int, sequences: int = 1) -> int:
    """The most that one rank hands to a collective in a decode step: Engram's sum, the logits or the hidden values."""
    widest = max(
        (STREAMS + 1) * geometry.hidden_size,
        -(-geometry.vocab_size // world_size),
        (geometry.experts_per_token + 1) * geometry.expert_width // world_size,
    )
    return sequences * SEQUENCE_ROWS * widest * _FP32_BYTES
