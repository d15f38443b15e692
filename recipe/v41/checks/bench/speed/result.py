"""What `v41 bench speed --json` prints, and `--from` reads."""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from statistics import quantiles
from typing import Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    computed_field,
)

from v41.errors import InputError


class Part(StrEnum):
    EXPERTS = "experts"
    DENSE = "dense"
    ROUND = "round"
    BATCH = "batch"
    MISS = "miss"
    FOLLOW_UP = "follow-up"
    PREFILL = "prefill"
    LONGEST = "longest"
    HOST = "host"


GIGA, TERA = 1e9, 1e12
MS_PER_SECOND, US_PER_SECOND = 1e3, 1e6


class _Part(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Figure(_Part):
    median: float
    spread: float | None = None  # between the quartiles; one sample, or a count, has none
    samples: int = 1

    @classmethod
    def of(cls, values: Sequence[float], scale: float = 1.0) -> Self:
        if len(values) == 1:
            return cls(median=scale * values[0])
        low, median, high = quantiles(values, method="inclusive")
        return cls(median=scale * median, spread=scale * (high - low), samples=len(values))


class Row(Figure):
    name: str
    label: str
    unit: str
    baseline: str = ""  # another project's figure, with that project's name
    target: float | None = None
    at_least: bool = False  # otherwise the target is an upper bound
    roofline_share: float | None = None  # the least time that the ceilings allow, over the time taken
    note: str = ""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return self.median >= self.target if self.at_least else self.median <= self.target


class Ceilings(_Part):
    copy_gb_per_s: PositiveFloat  # within the GPU; bytes read and written
    gemm_tflop_per_s: PositiveFloat  # cuBLAS in FP16
    pinned_gb_per_s: PositiveFloat  # from the host

    def least_seconds(self, moved_bytes: float, flops: float) -> float:
        return max(moved_bytes / GIGA / self.copy_gb_per_s, flops / TERA / self.gemm_tflop_per_s)


class Work(_Part):
    """One rank's work, counted from the arguments of the ops that it ran."""

    weight_bytes: int = 0
    flops: int = 0
    collectives: int = 0
    received_bytes: int = 0  # from the other ranks, were they there
    overlapped_bytes: int = 0  # of those, in collectives that had an op launched between their start and their wait


class KernelTime(_Part):
    name: str
    launches: float
    ms: float


class RoundDetails(_Part):
    warm_ms: PositiveFloat
    work: Work
    fresh_misses: NonNegativeFloat  # in one round
    miss_bytes: NonNegativeFloat  # this rank's, for one miss
    engram_rows: NonNegativeFloat  # this rank's, in one round


class Prefill(_Part):
    """One rank's measurement of a prefill, from the first new token to the last."""

    tokens: PositiveInt
    follows: bool  # a follow-up turn, which ends with the reply's first round
    wall_seconds: PositiveFloat
    gpu_seconds: PositiveFloat | None  # during which any kernel ran; None where the profiler saw none
    inward_bytes: int
    outward_bytes: int
    engram_rows: int  # looked up, whether they came from the file or from its cache
    work: Work
    engram_reads: NonNegativeInt | None = None  # from the file; early runs did not store this
    disk_wait_seconds: NonNegativeFloat = 0  # within `wall_seconds`
    chunk: PositiveInt = 8192

    @property
    def disk_reads(self) -> int:
        return self.engram_rows if self.engram_reads is None else self.engram_reads

    @property
    def own_seconds(self) -> float:
        """The wall time that the measuring machine's disk does not account for."""
        return self.wall_seconds - self.disk_wait_seconds


class Launches(_Part):
    by_layer: list[int]
    in_round: int  # with the inputs, the embedding, the head, sampling and the drafter
    median_layer: dict[str, int]


class Result(_Part):
    format: Literal["v41-speed"] = "v41-speed"
    version: Literal[1] = 1
    card: str = ""
    multiprocessors: PositiveInt | None = None  # if the run was limited to some of the card's
    code: str = ""
    targets_for: str = "an H200"  # the card for which the targets were set; early runs did not store this
    ranks: PositiveInt = 1
    ceilings: Ceilings | None = None
    rows: list[Row] = []
    round: RoundDetails | None = None
    launches: Launches | None = None
    prefills: list[Prefill] = []
    breakdowns: dict[str, list[KernelTime]] = Field(default_factory=dict)
    failed: dict[str, str] = Field(default_factory=dict)  # by part
    peer: dict[str, PositiveFloat] = Field(default_factory=dict)  # llama.cpp's µs, if it was timed in this run

    @property
    def hardware(self) -> str:
        return self.card if self.multiprocessors is None else f"{self.multiprocessors} multiprocessors of {self.card}"

    def row(self, name: str) -> Row | None:
        return next((row for row in self.rows if row.name == name), None)


def read_results(paths: Sequence[Path]) -> Result:
    """Merges runs of different parts. Where two have the same figure, the later counts."""
    whole = Result()
    for path in paths:
        part = _read(path)
        if whole.card and part.card and part.hardware != whole.hardware:
            raise InputError(f"{path} was measured on {part.hardware}, and the files before it on {whole.hardware}")
        if part.card:
            whole.card, whole.multiprocessors = part.card, part.multiprocessors
            whole.code, whole.targets_for = part.code, part.targets_for
        whole.ranks = max(whole.ranks, part.ranks)
        whole.ceilings = part.ceilings or whole.ceilings
        whole.round = part.round or whole.round
        whole.launches = part.launches or whole.launches
        whole.rows = list({row.name: row for row in whole.rows + part.rows}.values())
        whole.prefills = list({(each.tokens, each.follows): each for each in whole.prefills + part.prefills}.values())
        whole.breakdowns |= part.breakdowns
        whole.failed |= part.failed
        whole.peer |= part.peer
    return whole


def _read(path: Path) -> Result:
    try:
        result = Result.model_validate_json(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValidationError as error:
        first = error.errors()[0]
        problem = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
    else:
        if {"format", "version"} <= result.model_fields_set:
            return result
        problem = "it names no format and version"
    raise InputError(f"{path} is not the output of `v41 bench speed --json`: {problem}")
