"""A vLLM plugin that makes the real engine fail on cue, inside a test's server."""

import math
import os
import time
from pathlib import Path

import psutil

NAN_PROMPT = [0, 101, 101, 101]
CRASH_PROMPT = [0, 102, 102, 102]
STALLED_LANE_PROMPT = [0, 103, 103, 103]
DEVICE_FAULT_PROMPT = [0, 104, 104, 104]
HANG_PROMPT = [0, 105, 105, 105]
DEAD_LANE_PROMPT = [0, 106, 106, 106]  # as STALLED_LANE_PROMPT, with the real waits
HELD_PROMPT = [0, 107, 107, 107]  # its step lasts until there is a file called RELEASE in the run folder
RELEASE = "release"
CRASH_MESSAGE = "the planted crash"
LOAD_MESSAGE = "the planted flaw in the checkpoint"
STALL_MESSAGE = "the planted stall has begun"
AT_LOAD = "V41_TEST_FAULT_AT_LOAD"

_SHORT_TIMEOUT_NANOSECONDS = 100_000_000
_BYTES_LEFT_TO_A_STARVED_RANK = 512 << 20


def _fault_on(device):
    """Causes a device fault. On a GPU it surfaces at the next use of the device; on a CPU, torch's error is raised."""
    import torch

    if device.type != "cuda":
        raise torch.AcceleratorError(
            "CUDA error: device-side assert triggered\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
        )
    torch.zeros(1, device=device)[torch.tensor([1 << 20], device=device)]


def plant():
    from v41.engine.engine import Engine
    from v41.errors import InputError
    from v41.memory.experts.lane import Lane

    load, decode, start_round = Engine.load, Engine.start_round, Lane.start_round
    is_last_rank = stalling = False

    def faulty_load(checkpoint, group, *arguments, **options):
        nonlocal is_last_rank
        is_last_rank = group.rank == group.world_size - 1
        if is_last_rank and os.environ[AT_LOAD] == "refuse":
            raise InputError(LOAD_MESSAGE)
        if is_last_rank and os.environ[AT_LOAD] == "starve":
            limit = psutil.Process().memory_info().vms + _BYTES_LEFT_TO_A_STARVED_RANK
            psutil.Process().rlimit(psutil.RLIMIT_AS, (limit, limit))
        engine = load(checkpoint, group, *arguments, **options)  # first, as rank 0 reads no weight without the others
        if is_last_rank and os.environ[AT_LOAD] == "stall":
            print(STALL_MESSAGE, flush=True)
            time.sleep(24 * 60 * 60)
        return engine

    def faulty_decode(engine, batch, *ahead):
        nonlocal stalling
        tokens = batch[0].tokens
        stalling = is_last_rank and tokens[: len(STALLED_LANE_PROMPT)] == STALLED_LANE_PROMPT
        if is_last_rank and tokens[: len(CRASH_PROMPT)] == CRASH_PROMPT:
            raise RuntimeError(CRASH_MESSAGE)
        if is_last_rank and tokens[: len(DEVICE_FAULT_PROMPT)] == DEVICE_FAULT_PROMPT:
            _fault_on(engine.device)
        if is_last_rank and tokens[: len(HANG_PROMPT)] == HANG_PROMPT:
            time.sleep(24 * 60 * 60)
        if is_last_rank and tokens[: len(DEAD_LANE_PROMPT)] == DEAD_LANE_PROMPT:
            engine.experts.lane.stop()
            print(STALL_MESSAGE, flush=True)
        while tokens[: len(HELD_PROMPT)] == HELD_PROMPT and not Path(os.environ["TMPDIR"], RELEASE).exists():
            time.sleep(0.05)
        for part in batch:
            if part.tokens[: len(NAN_PROMPT)] == NAN_PROMPT:
                engine.model.kv.windows.rings[:, part.slot] = math.nan
        return decode(engine, batch, *ahead)

    def faulty_start_round(lane):
        if stalling:
            lane.timeout_nanoseconds = _SHORT_TIMEOUT_NANOSECONDS
            lane.stop()
        start_round(lane)

    Engine.load, Engine.start_round, Lane.start_round = staticmethod(faulty_load), faulty_decode, faulty_start_round
