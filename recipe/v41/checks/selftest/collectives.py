"""The collectives between real ranks, over each route, against sums and joins worked out locally."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from v41.comm.group import Group, ProcessGroup
from v41.comm.peer import peer_kernels
from v41.comm.sharing import SharingRefused
from v41.comm.spawn import run_ranks
from v41.errors import FaultError
from v41.ops.toolchain.driver import DriverLauncher
from v41.ops.workspace import HeapWorkspace

_GIGABYTE = 1e9
_MILLISECOND = 1e-3
_MICROSECOND = 1e-6
_TIMED_CALLS = 40
_TIMED_PREFILL_CALLS = 3
_REORDERED_SUM_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Message:
    """What each rank passes to one collective."""

    gather: bool
    rows: int
    columns: int
    dtype: torch.dtype = torch.float32

    def __str__(self) -> str:
        return f"{'gather' if self.gather else 'sum'} of {self.rows} x {self.columns} {self.dtype}"

    @property
    def nbytes(self) -> int:
        return self.rows * self.columns * self.dtype.itemsize

    def draw(self, rank: int, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(hash((self.rows, self.columns, rank, seed)))
        return torch.randn((self.rows, self.columns), generator=generator).to(self.dtype)

    def expected(self, world_size: int, seed: int) -> Tensor:
        parts = [self.draw(rank, seed) for rank in range(world_size)]
        return torch.cat(parts, dim=1) if self.gather else reduce(torch.add, parts)

    def send(self, group: Group, x: Tensor) -> Tensor:
        return group.gather_columns(x, HeapWorkspace(group.device)) if self.gather else group.all_reduce(x)


USUAL_SUM = Message(False, 6, 5120)
# The release's decode messages on four ranks, and some that fit no alignment; long and short ones alternate.
MESSAGES = (
    USUAL_SUM,
    Message(True, 6, 32_320),
    Message(False, 1, 3),
    Message(False, 6, 25_600),
    Message(True, 1, 1280),
    Message(True, 6, 4032, torch.float16),
    Message(True, 5, 1237, torch.float16),
    Message(False, 1, 5120),
    Message(True, 3, 1025),
)
MAX_BYTES = max(message.nbytes for message in MESSAGES)
# A tile of a prefill's attention and of its experts. NCCL sends messages this long by another protocol.
PREFILL_SUM = Message(False, 2048, 5120)
PREFILL_MESSAGES = (PREFILL_SUM, Message(True, 8191, 576, torch.float16))


@dataclass
class Report:
    ranks: int
    problems: list[str] = field(default_factory=list)
    gb_per_s: dict[str, float] = field(default_factory=dict)  # by "sender>receiver"
    sum_us: float | None = None  # USUAL_SUM over peer memory, in a graph
    prefill_sum_ms: float | None = None  # PREFILL_SUM over NCCL
    peer_memory_refused: str | None = None  # why, if the driver allows none; that is no fault

    def __str__(self) -> str:
        if self.problems:
            return "\n    ".join([f"FAILED collectives of {self.ranks} ranks", *self.problems])
        parts = [f"collectives of {self.ranks} ranks: passed"]
        if self.peer_memory_refused is None:
            pairs = ", ".join(f"{pair} {speed}" for pair, speed in self.gb_per_s.items())
            parts += [f"a {USUAL_SUM} takes {self.sum_us} µs", f"GB/s: {pairs}"]
        else:
            parts.append(f"peer memory is off, which makes decode slower, because {self.peer_memory_refused}")
        if self.prefill_sum_ms is not None:
            parts.append(f"a {PREFILL_SUM} over NCCL takes {self.prefill_sum_ms} ms")
        return "; ".join(parts)


def check_collectives(ranks: int) -> Report:
    """Checks the collectives on `ranks` ranks. If they have to share cards, gloo stands in for NCCL."""
    torch.cuda.empty_cache()  # the op cases may have left this process holding whole cards
    try:
        reports = run_ranks(ranks, "cuda", check_rank)
    except FaultError as error:
        return Report(ranks, [str(error)])
    reports[0].problems = list(dict.fromkeys(problem for report in reports for problem in report.problems))
    return reports[0]


def check_rank(group: ProcessGroup) -> Report:
    report = Report(group.world_size)
    group.use_peer_memory(DriverLauncher(group.device, peer_kernels()), MAX_BYTES)
    group.connect_for_sharding()  # which checks those collectives
    report.problems += eager_problems(group, MESSAGES, seed=0, decoding=False)
    if group.nccl:
        report.problems += _nccl_problems(group)
        report.prefill_sum_ms = round(_seconds_a_prefill_sum(group) / _MILLISECOND, 2)
    report.problems += eager_problems(group, MESSAGES, seed=1, decoding=True)
    if group.peer_link is None:
        if isinstance(group.peer_failure, SharingRefused):
            report.peer_memory_refused = str(group.peer_failure)
        else:
            report.problems.append(f"peer memory is off, because {group.peer_failure}")
        return report
    report.gb_per_s = {f"{a}>{b}": round(speed / _GIGABYTE, 1) for (a, b), speed in group.peer_link.speeds.items()}
    report.problems += _replay_problems(group, (2, 3, 4), "over peer memory")
    report.sum_us = round(_seconds_a_sum(group) / _MICROSECOND, 1)
    group.check()
    return report


def eager_problems(group: Group, messages: Sequence[Message], seed: int, decoding: bool) -> list[str]:
    """Sends the messages back to back. With `decoding`, sums must have the bits that rank order gives."""
    inputs = [message.draw(group.rank, seed).to(group.device) for message in messages]
    with group.decoding() if decoding else nullcontext():
        results = [message.send(group, x) for message, x in zip(messages, inputs, strict=True)]
    stage, tolerance = ("in decode", 0.0) if decoding else ("in a prefill", _REORDERED_SUM_TOLERANCE)
    return [f"{problem} {stage}" for problem in _mismatches(group, messages, results, seed, tolerance)]


def _nccl_problems(group: ProcessGroup) -> list[str]:
    """Checks NCCL at a prefill's sizes, and in decode as it runs without peer memory."""
    problems = eager_problems(group, PREFILL_MESSAGES, seed=0, decoding=False)
    with _without_peers(group):
        problems += [f"{problem} over NCCL" for problem in eager_problems(group, MESSAGES, seed=5, decoding=True)]
        problems += _replay_problems(group, (6, 7), "over NCCL")
    return problems


@contextmanager
def _without_peers(group: ProcessGroup) -> Iterator[None]:
    link, group.peer_link = group.peer_link, None
    try:
        yield
    finally:
        group.peer_link = link


def _replay_problems(group: Group, seeds: Sequence[int], route: str) -> Iterator[str]:
    inputs = [message.draw(group.rank, 0).to(group.device) for message in MESSAGES]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"), group.decoding():
        results = [message.send(group, x) for message, x in zip(MESSAGES, inputs, strict=True)]
    for seed in seeds:
        for message, x in zip(MESSAGES, inputs, strict=True):
            x.copy_(message.draw(group.rank, seed))
        graph.replay()
        yield from (f"{problem} in a graph {route}" for problem in _mismatches(group, MESSAGES, results, seed, 0.0))
    graph.reset()  # NCCL cannot shut down while a graph holds its work


def _mismatches(
    group: Group, messages: Sequence[Message], results: Sequence[Tensor], seed: int, tolerance: float
) -> Iterator[str]:
    for message, result in zip(messages, results, strict=True):
        if not torch.allclose(result.cpu(), message.expected(group.world_size, seed), rtol=0, atol=tolerance):
            yield f"rank {group.rank} got a wrong {message}"


def _seconds_a_sum(group: Group) -> float:
    x = torch.zeros((USUAL_SUM.rows, USUAL_SUM.columns), device=group.device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"), group.decoding():
        for _ in range(_TIMED_CALLS):
            group.all_reduce(x)
    return _seconds(graph.replay) / _TIMED_CALLS


def _seconds_a_prefill_sum(group: Group) -> float:
    x = torch.zeros((PREFILL_SUM.rows, PREFILL_SUM.columns), device=group.device)
    return _seconds(lambda: [group.all_reduce(x) for _ in range(_TIMED_PREFILL_CALLS)]) / _TIMED_PREFILL_CALLS


def _seconds(work: Callable[[], object]) -> float:
    events: list[Any] = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    for event in events:  # the first run is not timed, and brings the ranks into step
        work()
        event.record()
    torch.cuda.synchronize()
    milliseconds: float = events[0].elapsed_time(events[1])
    return milliseconds * _MILLISECOND
