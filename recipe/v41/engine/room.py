"""Holds the plan's one estimate for a card, its context and NCCL, against the card itself before the weights load."""

import math

import torch

from v41.engine.allowances import MARGIN_BYTES
from v41.engine.plan import Plan
from v41.errors import FaultError
from v41.settings.machine import MIB

_NOT_TENSORS = ("peer buffers", "context, NCCL and graphs", "margin")
_OFFLOAD_STEPS = 1000


def check_room(plan: Plan, rank: int, device: torch.device) -> None:
    """Once the group has connected. Otherwise the last weights would find the card full, minutes later."""
    if device.type != "cuda":
        return
    needed = sum(nbytes for item, nbytes in plan.gpu_bytes.items() if item not in _NOT_TENSORS)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    if (short := needed - torch.cuda.mem_get_info(device)[0] - cached) <= 0:
        return
    store = plan.ranks[rank].store
    offload = plan.offload + (short + MARGIN_BYTES) / (store.experts * sum(store.expert_bytes))
    remedy = "Stop what else uses the card"
    if offload < 1:
        remedy += f", or serve with --offload {math.ceil(offload * _OFFLOAD_STEPS) / _OFFLOAD_STEPS:g}"
    raise FaultError(
        f"with CUDA and NCCL started, {device} has {math.ceil(short / MIB)} MiB too little free for the plan. {remedy}"
    )
