"""Times the candidates for each field of a `Tiling`, on the op cases that it affects."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from gguf import GGMLQuantizationType as Type

from v41.checks.bench.ops import time_case
from v41.checks.selftest.ops.case import Case, Cost
from v41.checks.selftest.ops.guards import GuardedWorkspace
from v41.checks.selftest.ops.rig import Rig
from v41.checks.selftest.ops.table.experts import ExpertsDown, ExpertsUp, Picks, TileDown, TileUp
from v41.checks.selftest.ops.table.matrices import Linear
from v41.checks.selftest.ops.tensors import same_bits
from v41.ops.cuda.tiling import Tiling
from v41.ops.operands import SEQUENCE_ROWS

LEAST_GAIN = 0.02
"""The share by which a candidate must beat the default, to stand out from noise."""

_ALWAYS = 1024  # blocks for each multiprocessor: more than any grid has
_DENSE = (
    (Type.Q5_K, (8192, 1280)),
    (Type.Q5_K, (2048, 4096)),
    (Type.Q5_K, (5120, 2048)),
    (Type.Q8_0, (1280, 5120)),
    (Type.BF16, (384, 5120)),
)


@dataclass(frozen=True)
class Trials:
    candidates: Sequence[int]
    cases: Sequence[Case]


@dataclass(frozen=True)
class Choice:
    field: str
    default: int
    chosen: int
    relative_times: dict[int, float]  # by candidate: the geometric mean over the cases, against the default
    other_bits: list[int]  # candidates that were left out, as they changed the result's bits


def _dense(*token_counts: int) -> list[Case]:
    return [
        Linear(type=type, shape=shape, tokens=count, cost=Cost.GPU, timed=True)
        for type, shape in _DENSE
        for count in token_counts
    ]


RELEASE_TRIALS = {
    "deep_blocks": Trials((0, 1, 2, 4, _ALWAYS), _dense(SEQUENCE_ROWS)),
    "wide_blocks": Trials((0, 1, 2, 4, _ALWAYS), _dense(16, 48)),
    "small_tile_blocks": Trials((0, 1, 2, 4), _dense(128, 512)),
    "thin_expert_blocks": Trials(
        (2, 4, 8, 16, _ALWAYS),
        [kind(type=Type.IQ1_M, tokens=256, cost=Cost.GPU, timed=True) for kind in (TileUp, TileDown)],
    ),
    "picks_at_once": Trials(
        (1, 2, 3),
        [
            kind(type=Type.IQ1_M, tokens=SEQUENCE_ROWS, picks=Picks.OVERLAPPING, cost=Cost.GPU, timed=True)
            for kind in (ExpertsUp, ExpertsDown)
        ],
    ),
}


def tune(rig: Rig, trials: Mapping[str, Trials]) -> Iterator[Choice]:
    """Tunes each field by itself, as they affect different launches, and leaves the winners in `rig.tiling`."""
    winners: dict[str, int] = {}
    for field, each in trials.items():
        choice = _choose(rig, field, each)
        winners[field] = choice.chosen
        rig.tiling = Tiling(**winners)
        yield choice


def _choose(rig: Rig, field: str, trials: Trials) -> Choice:
    default = getattr(Tiling(), field)
    times: dict[int, list[float]] = {candidate: [] for candidate in (default, *trials.candidates)}
    other_bits = set()
    for case in trials.cases:
        expected = None
        for candidate, own_times in times.items():
            rig.tiling = Tiling(**{field: candidate})
            ops = rig.ops(case.geometry, GuardedWorkspace(rig.device))
            outputs = case.outputs(ops, case.operands(case.draw(rig.device)))
            expected = expected or outputs
            if not all(same_bits(outputs[path], expected[path]) for path in expected):
                other_bits.add(candidate)
            own_times.append(time_case(case, rig).median_us)
    relative = {
        candidate: geometric_mean(own / usual for own, usual in zip(times[candidate], times[default], strict=True))
        for candidate in sorted(times.keys() - other_bits)
    }
    best = min(relative, key=relative.__getitem__)
    return Choice(field, default, best if relative[best] < 1 - LEAST_GAIN else default, relative, sorted(other_bits))
