"""Counts what a round launches: our kernels, the collectives, and whatever torch runs on the device."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from v41.checks.bench.rehearsal.conversation import Pass
from v41.checks.bench.rehearsal.rank import LoneRank
from v41.checks.bench.speed.observing import Call, Kind, observing
from v41.checks.bench.speed.result import Launches

_LAUNCH_NOTHING = ("empty", "new_empty", "_unsafe_view", "lift_fresh")


def count_launches(rank: LoneRank, eager_round: Pass) -> Launches:
    """Counts an eager round's launches, which a graph would hold too, less the one that scripts the routing."""
    counter = _LaunchCounter(rank)
    before = counter.so_far()
    with observing(rank.engine.model, counter.observe), counter:
        eager_round()
    by_size = sorted(counter.layers, key=Counter.total)
    return Launches(
        by_layer=[layer.total() for layer in counter.layers],
        in_round=(counter.so_far() - before).total(),
        median_layer=dict(sorted(by_size[len(by_size) // 2].items())),
    )


class _LaunchCounter(TorchDispatchMode):
    def __init__(self, rank: LoneRank) -> None:
        super().__init__()
        self.layers: list[Counter[str]] = []
        self._rank = rank
        self._others: Counter[str] = Counter()
        self._within_collective = False

    def so_far(self) -> Counter[str]:
        launcher = self._rank.launcher
        return self._others + (Counter() if launcher is None else launcher.launched)

    @contextmanager
    def observe(self, call: Call) -> Iterator[None]:
        if call.kind is Kind.LAYER:
            before = self.so_far()
            yield
            self.layers.append(self.so_far() - before)
        elif call.kind is Kind.COLLECTIVE:
            self._others[call.name] += 1
            self._within_collective = True
            yield
            self._within_collective = False
        else:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, device = func.overloadpacket.__name__, self._rank.engine.device
        if self._within_collective or func.is_view or name.startswith(_LAUNCH_NOTHING):
            return result
        tensors = [each for each in (*args, result) if isinstance(each, Tensor)]
        on_device = any(each.device.type == device.type and each.numel() for each in tensors)
        if on_device and not any(map(self._rank.script.holds, tensors)):
            self._others[f"torch {name}"] += 1
        return result
