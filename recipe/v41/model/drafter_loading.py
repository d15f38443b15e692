"""From a drafter's files to one rank's `Drafter`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from v41.checkpoint.drafter import geometry as names
from v41.memory.kv.store import KvStore
from v41.model.drafter import Drafter
from v41.model.loading import WeightLoader, WeightSource, expert_layouts
from v41.model.transformer import Transformer
from v41.model.weights import DrafterWeights
from v41.ops.drafting import Markov
from v41.ops.matrix import ExpertLayout, RoutedExperts
from v41.ops.operands import ExpertTile, Routing, SortedPicks
from v41.settings.switches import Switches


class ResidentExperts:
    """An `ExpertSource` for decode steps, with every expert on the device."""

    def __init__(self, layouts: Sequence[ExpertLayout], experts: int, device: torch.device) -> None:
        *self._starts, total = accumulate((experts * layout.nbytes for layout in layouts), initial=0)
        self._arena = torch.empty(total, dtype=torch.uint8, device=device)
        self.layers = [
            RoutedExperts(layout, self._arena, start + layout.nbytes * torch.arange(experts, device=device))
            for layout, start in zip(layouts, self._starts, strict=True)
        ]
        self.nbytes = total

    def put(self, layer: int, expert: int, packed: Tensor) -> None:
        self._arena[self._starts[layer] + expert * len(packed) :][: len(packed)] = packed

    def fetcher(self, layer: int) -> None:
        pass

    def tiles(self, layer: int, routing: Routing, picks: SortedPicks) -> Iterator[tuple[ExpertTile, RoutedExperts]]:
        raise ValueError("a drafter's stages never run a prefill")


@dataclass(frozen=True)
class DrafterSource:
    geometry: names.DrafterGeometry
    weights: WeightSource


def place_drafter(
    source: DrafterSource, target: Transformer, switches: Switches, device: torch.device
) -> tuple[Drafter, WeightLoader]:
    """A drafter on the target's backend, workspace and group, and the loader that has yet to read its weights."""
    geometry, stages = source.geometry, source.geometry.stages
    experts = ResidentExperts(expert_layouts(source.weights.slices, stages), stages.experts, device)
    loader = WeightLoader(source.weights, experts, stages, device)
    weights = DrafterWeights(
        stages=replace(target.weights, layers=loader.layers(), norm=loader.floats(names.OUTPUT_NORM)),
        main_proj=loader.matrix(names.PROJECTION),
        main_norm=loader.floats(names.PROJECTION_NORM),
        markov=Markov(
            loader.matrix(names.MARKOV_EMBEDDING), loader.matrix(names.MARKOV_HEAD), target.weights.vocabulary.start
        ),
        confidence_proj=loader.floats(names.CONFIDENCE)[0],
    )
    ops = target.ops.with_geometry(replace(stages, window=stages.window + geometry.block))
    kv = KvStore.windows_only(stages, device, target.kv.slots)
    transformer = Transformer(weights.stages, kv, experts, ops, target.group, switches)
    return Drafter(geometry, weights, transformer, loader.dense_bytes + experts.nbytes), loader
