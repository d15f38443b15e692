"""What one pass computes, and how little of it a prefill needs: the decoder skip, and the replay of windows."""

from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from v41.checkpoint.geometry import Geometry
from v41.memory.kv.windows import Span
from v41.ops.matrix import Matrix
from v41.ops.operands import Rows
from v41.ops.playback import Playback, run_directly
from v41.ops.workspace import Workspace

_Result = TypeVar("_Result")

TILE_TOKENS = 2048
"""The embedding, Engram and attention take a chunk in tiles of this many tokens, which bounds their scratch."""


@dataclass(frozen=True)
class Tail:
    """How many of a pass's last tokens a layer works on."""

    window: int  # tokens that get a window row
    full: int  # tokens that also go through attention and the experts


@dataclass(frozen=True)
class ImageRows:
    """The part of an image's span that lies in a chunk, from the chunk's token `start` on."""

    start: int
    embeddings: Tensor  # [rows, D], on the host


@dataclass(frozen=True)
class Step:
    tokens: Tensor  # int32 [T]
    rows: Rows
    span: Span | None  # None in decode, where the host does not fix the positions
    engram_rows: Mapping[int, Matrix]  # by layer: [T, this rank's columns · de]
    tails: tuple[Tail, ...]  # by layer
    outputs: int  # how many of the last tokens need logits
    replayed: int = 0  # how many of the first tokens have their global rows already
    fetch_engram: Callable[[int, Matrix], None] | None = None  # in a round: fills a layer's `engram_rows`
    images: tuple[ImageRows, ...] = ()
    image_router_biases: Tensor | None = None  # [layers, E]
    playback: Playback = run_directly  # runs the parts that each layer repeats

    @property
    def decoding(self) -> bool:
        return self.span is None

    def image_rows(self, tail: int, run: range) -> Iterator[tuple[slice, Tensor]]:
        """Each image's positions in a `run` of the last `tail` tokens: their rows in the run, and their embeddings."""
        for image in self.images:
            tokens = range(len(self.tokens) - tail + run.start, len(self.tokens) - tail + run.stop)
            start, stop = max(image.start, tokens.start), min(image.start + len(image.embeddings), tokens.stop)
            if start < stop:
                rows = slice(start - tokens.start, stop - tokens.start)
                yield rows, image.embeddings[start - image.start : stop - image.start]


def whole_pass(geometry: Geometry, tokens: int) -> tuple[Tail, ...]:
    return (Tail(tokens, tokens),) * geometry.layers


def skipping_pass(geometry: Geometry, positions: range, logits_from: int, rows_from: int = 0) -> tuple[Tail, ...]:
    """Each layer's tail in a chunk, if logits are needed from `logits_from` on, and global rows from `rows_from`."""

    def tokens_from(position: int) -> int:
        return len(range(max(position, positions.start), positions.stop))

    reach = geometry.window - 1
    firsts = _first_outputs(geometry, rows_from, logits_from)[1:]
    return tuple(Tail(window=tokens_from(first - reach), full=tokens_from(first)) for first in firsts)


def replay_start(geometry: Geometry, rows: int, logits_from: int) -> int:
    """The first token that must be run again to rebuild the windows, if the global rows below `rows` are kept."""
    return max(0, _first_outputs(geometry, rows, logits_from)[0])


def decoder_start(geometry: Geometry, logits_from: int) -> int:
    """The first position whose window rows the decoder needs."""
    decoder_layers = geometry.layers - max(geometry.kv_source_layers, default=0)
    return logits_from - (geometry.window - 1) * decoder_layers


def _first_outputs(geometry: Geometry, rows_from: int, logits_from: int) -> list[int]:
    """The first position at which the output is needed: of the embedding, and then of each layer.

    But for global rows, a token reaches later ones only through window rows, W - 1 positions in each layer.
    """
    firsts = [logits_from]
    for layer in reversed(range(geometry.layers)):
        for_windows = firsts[-1] - (geometry.window - 1)
        firsts.append(min(for_windows, rows_from) if layer in geometry.kv_source_layers else for_windows)
    return firsts[::-1]


def last(count: int, total: int) -> slice:
    """The last `count` of `total` rows; unlike `-count:`, also right for none."""
    return slice(total - count, total)


def tiles(total: int, size: int) -> list[slice]:
    """Cuts `total` rows into runs of `size`; 0 is all of them."""
    size = size or max(total, 1)
    return [slice(start, start + size) for start in range(0, total, size)]


def scoped_tiles(workspace: Workspace, total: int, size: int) -> Iterator[slice]:
    """Like `tiles`, but what a tile takes from the workspace is given back before the next."""
    for tile in tiles(total, size):
        with workspace.scope():
            yield tile


def run_to_end(work: Generator[object, None, _Result]) -> _Result:
    """Runs a pass that offers to pause, without pausing, and gives its result."""
    try:
        while True:
            next(work)
    except StopIteration as end:
        result: _Result = end.value
        return result
