"""The parts of the memory plan that are worked out from shapes or estimated, as no pass allocates them."""

from v41.checkpoint.geometry import STREAMS, Geometry
from v41.ops.operands import COEFFICIENTS, DECODE_ROWS
from v41.settings.machine import MIB

_FP32_BYTES = 4

CONTEXT_BYTES = 800 * MIB
"""The CUDA context, loaded kernels, NCCL's buffers and the graphs: an estimate."""

MARGIN_BYTES = 256 * MIB
"""Left free on a card. Sampling and a batch of weights on its way in use some of it."""

RANK_PROCESS_BYTES = 900 * MIB
"""Python, torch and CUDA's libraries in one rank, as the rehearsal showed them on an H100 host."""

_FRONT_END_BYTES = 2048 * MIB  # the launcher, the API server and vLLM's engine core
_GPU_WORKER_BYTES = 1150 * MIB  # vLLM, NCCL and the start-up check's libraries, in each rank

_DRAFTER_STAGES = 3
_DRAFTER_EXPERTS = 128
_DRAFTER_MARKOV_RANK = 256
_MXFP4_BYTES, _Q8_0_BYTES, _BF16_BYTES = 17 / 32, 34 / 32, 2


def server_bytes(world_size: int, on_gpus: bool) -> int:
    """What serving adds to the ranks' bare processes: an estimate."""
    return _FRONT_END_BYTES + (world_size * _GPU_WORKER_BYTES if on_gpus else 0)


def decode_message_bytes(geometry: Geometry, world_size: int) -> int:
    """The most that one rank hands to a collective in a decode step: Engram's sum, the logits or the hidden values."""
    widest = max(
        (STREAMS + 1) * geometry.hidden_size,
        -(-geometry.vocab_size // world_size),
        (geometry.experts_per_token + 1) * geometry.expert_width // world_size,
    )
    return DECODE_ROWS * widest * _FP32_BYTES


def drafter_bytes(geometry: Geometry, world_size: int) -> int:
    """One rank's share of a DSpark drafter for this model, in its published types and split as the model is."""
    g, width = geometry, geometry.hidden_size
    experts = min(g.experts, _DRAFTER_EXPERTS)
    expert = 3 * g.expert_width * width
    attention = g.heads * g.head_dim * (g.query_rank + g.output_rank) + g.output_groups * g.output_rank * width
    split = _DRAFTER_STAGES * (experts * expert * _MXFP4_BYTES + (attention + expert + width * width) * _Q8_0_BYTES)
    split += 2 * g.vocab_size * _DRAFTER_MARKOV_RANK * _BF16_BYTES
    whole = (g.query_rank + g.head_dim) * width * _Q8_0_BYTES + (
        experts + 2 * COEFFICIENTS * STREAMS
    ) * width * _FP32_BYTES
    return round(split / world_size + _DRAFTER_STAGES * whole)
