"""`v41 bench rehearsal`."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from v41.cli.options import ChunkOption, JsonOption
from v41.errors import FaultError, InputError
from v41.settings.gpus import find_gpus
from v41.settings.machine import GIB, MIB

if TYPE_CHECKING:
    from v41.checks.bench.rehearsal.run import Rehearsal

_PEAKS = {
    "gpu_driver": "GPU, as the driver sees it",
    "gpu_torch": "GPU, torch's tensors",
    "host": "host, the whole process",
    "host_growth": "host, growth from loading on",
}
_LABEL_WIDTH = 32


def rehearsal(
    tokens: Annotated[int, typer.Option(metavar="N", min=1, help="The prompt's length.")] = 16_384,
    rounds: Annotated[
        int, typer.Option(metavar="N", min=1, help="Rounds after it: verify six rows, draft five.")
    ] = 200,
    chunk: ChunkOption = None,
    timeline: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Keep a prefill chunk's Chrome trace here.")
    ] = None,
    json_output: JsonOption = False,
) -> None:
    """Run one rank of four at the release's size, with random weights, on the first visible GPU."""
    check_timeline_path("--timeline", timeline)
    if not (gpus := find_gpus()).count:
        raise FaultError(f"the rehearsal needs a GPU of 32 GiB or more, but {gpus.evidence}")

    import torch

    from v41.checkpoint.drafter.release import release_drafter
    from v41.checkpoint.release import release_checkpoint
    from v41.checks.bench.rehearsal.run import rehearse
    from v41.cli.bench.reference_box import CARDS, plan_reference_box

    checkpoint = release_checkpoint()
    plan, switches = plan_reference_box(checkpoint, chunk)
    device = torch.device("cuda", 0)
    try:
        result = rehearse(
            checkpoint,
            plan,
            switches,
            device,
            card_bytes=min(CARDS),
            tokens=tokens,
            rounds=rounds,
            timeline=timeline,
            drafter=release_drafter(),
        )
    except torch.OutOfMemoryError as error:
        raise FaultError(f"the rank ran out of GPU memory: {error}") from error
    print(as_json(result) if json_output else as_text(result))
    if result.top_k.wrong:
        raise FaultError(f"{result.top_k.wrong} of {result.top_k.choices} top-k choices differ from the reference's")
    if not result.within_card:
        raise FaultError(f"the rank took more than {result.card_bytes / GIB:.1f} GiB of the card")


def check_timeline_path(flag: str, path: Path | None) -> None:
    if path is not None and (path.suffix != ".json" or not os.access(f"{path.parent}/.", os.W_OK)):
        raise InputError(f"{flag} is {path}; it must name a .json file in a writable folder")


def as_json(result: "Rehearsal") -> str:
    peaks = {name: asdict(peak) | {"excess": peak.excess} for name, peak in result.peaks.items()}
    return json.dumps(asdict(result) | {"peaks": peaks}, indent=2)


def as_text(result: "Rehearsal") -> str:
    return "\n\n".join("\n".join(part(result)) for part in (_times, _counts, _memory))


def _times(result: "Rehearsal") -> list[str]:
    round_ms = ", ".join(f"{name} {ms:.2f}" for name, ms in result.round_ms.items())
    least = result.warm_round_ms[min(result.warm_round_ms)]
    warm = [
        f"{ms:.2f} ms at {depth:,} tokens ({ms / least:.2f}x)" for depth, ms in sorted(result.warm_round_ms.items())
    ]
    overlap = "the profiler saw no kernels or no copies, so their overlap is unknown"
    if (seen := result.overlap) is not None:
        overlap = (
            f"{seen.hidden_share:.1%} of {seen.copy_ms:,.0f} ms of copies to the GPU "
            f"overlap its {seen.kernel_ms:,.0f} ms of kernels"
        )
    return [
        f"{result.card}: one rank of {result.ranks}, with {result.resident:.1%} of the experts resident.",
        "Weights are random, routing is SYNTHETIC, collectives are looped back and the Engram table is small.",
        f"Loading and warm-up: {result.load_seconds:.1f} s",
        f"Prefill of {result.prompt_tokens:,} tokens in chunks of {result.chunk:,}: {result.prefill_seconds:.2f} s",
        f"In its first chunk, {overlap}",
        f"{result.rounds} rounds {'with' if result.graphs else 'without'} CUDA graphs, ms: {round_ms}",
        f"A round that misses no expert, median: {'; '.join(warm)}",
        f"Top-k at that depth, with and without forced ties: {result.top_k.wrong} of {result.top_k.choices} differ",
    ]


def _counts(result: "Rehearsal") -> list[str]:
    lines = [f"{'This rank':<{_LABEL_WIDTH}}{'prefill':>16}{'all rounds':>16}{'a round':>16}"]
    for (name, prefill), decode in zip(asdict(result.prefill).items(), asdict(result.decode).values(), strict=True):
        lines.append(
            f"{name.replace('_', ' '):<{_LABEL_WIDTH}}{prefill:16,}{decode:16,}{decode / result.rounds:16,.1f}"
        )
    return [*lines, f"A shared uplink would carry {result.ranks} times these bytes."]


def _memory(result: "Rehearsal") -> list[str]:
    lines = [f"{'Peak memory, GiB':<{_LABEL_WIDTH}}{'measured':>9}{'planned':>9}{'excess':>9}  planned items"]
    for name, peak in result.peaks.items():
        sizes = f"{peak.measured_bytes / GIB:9.3f}{sum(peak.planned_bytes.values()) / GIB:9.3f}{peak.excess:+9.2%}"
        lines.append(f"{_PEAKS[name]:<{_LABEL_WIDTH}}{sizes}  {_listed(peak.planned_bytes)}")
    if result.within_card is not None:
        lines += [
            f"Not held here, and left out of both: {_listed(result.left_out_bytes)}; vLLM.",
            "NCCL is not loaded either, but shares its allowance with the context.",
            f"The rank {'stayed within' if result.within_card else 'EXCEEDED'} {result.card_bytes / GIB:.1f} GiB; "
            f"{result.free_bytes / MIB:,.0f} MiB were left at the peak.",
        ]
    return lines


def _listed(items: dict[str, int]) -> str:
    return "; ".join(f"{item} {nbytes / GIB:.2f}" for item, nbytes in items.items())
