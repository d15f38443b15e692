"""`v41 bench kv`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from v41.cli.options import JsonOption
from v41.errors import FaultError
from v41.settings.choices import gather, to_switches
from v41.settings.gpus import find_gpus

if TYPE_CHECKING:
    from v41.checks.bench.kv import KvTimings

_REPEATS = 15
_MEGABYTE = 1e6


def kv(
    tokens: Annotated[
        int, typer.Option(metavar="N", min=256, max=1 << 20, help="The conversation's length.")
    ] = 131_072,
    json_output: JsonOption = False,
) -> None:
    """Time saving and restoring a conversation of the release's size, on the first visible GPU."""
    if not (gpus := find_gpus()).count:
        raise FaultError(f"this benchmark needs a GPU, but {gpus.evidence}")

    import torch

    from v41.checkpoint.synth import RELEASE
    from v41.checkpoint.synth.drafter import RELEASE_DRAFTER
    from v41.checks.bench.kv import time_kv
    from v41.ops.cuda.backend import CudaOps
    from v41.ops.toolchain.driver import DriverLauncher
    from v41.ops.workspace import StackWorkspace

    device = torch.device("cuda", 0)
    ops = CudaOps(RELEASE, DriverLauncher(device), StackWorkspace())
    timings = time_kv(ops, RELEASE_DRAFTER.stages, device, tokens, _REPEATS, to_switches(gather({})))
    print((as_json if json_output else as_text)(timings, torch.cuda.get_device_name(device)))


def as_json(timings: "KvTimings", card: str) -> str:
    ratios = {"inward_ratio": timings.inward.ratio, "outward_ratio": timings.outward.ratio}
    return json.dumps({"card": card} | asdict(timings) | ratios, indent=2)


def as_text(timings: "KvTimings", card: str) -> str:
    lines = [
        f"{card}: one rank, {timings.tokens:,} tokens, {timings.row_bytes / _MEGABYTE:.0f} MB of global rows. Medians.",
        f"{'GB/s':<14}{'in pages':>10}{'contiguous':>12}{'ratio':>8}",
    ]
    for name, each in (("to the GPU", timings.inward), ("to the host", timings.outward)):
        lines.append(f"{name:<14}{each.block_gb_per_s:10.1f}{each.contiguous_gb_per_s:12.1f}{each.ratio:8.0%}")
    lines += [
        f"Saving a snapshot: {timings.save_ms:.1f} ms",
        f"Restoring the conversation from RAM: {timings.restore_ms:.1f} ms, "
        f"for {timings.restored_bytes / _MEGABYTE:.0f} MB to each card",
    ]
    return "\n".join(lines)
