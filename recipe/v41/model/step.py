"""What one pass computes, and how little of the decoder a prefill needs."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from v41.checkpoint.geometry import Geometry
from v41.memory.kv import Span
from v41.ops.matrix import Matrix
from v41.ops.operands import Rows


@dataclass(frozen=True)
class Tail:
    """How many of a pass's last tokens a layer works on. Global rows are always made for all of them."""

    window: int  # get a window row
    full: int  # also go through attention and the experts


@dataclass(frozen=True)
class Step:
    tokens: Tensor  # int32 [T]
    rows: Rows
    span: Span | None  # None in decode, where the host does not fix the positions
    engram_rows: Mapping[int, Matrix]  # by layer: [T, this rank's columns · de]
    tails: tuple[Tail, ...]  # by layer
    outputs: int  # how many of the last tokens need logits


def whole_pass(geometry: Geometry, tokens: int) -> tuple[Tail, ...]:
    return (Tail(tokens, tokens),) * geometry.layers


def skipping_pass(geometry: Geometry, positions: range, logits_from: int) -> tuple[Tail, ...]:
    """The exact decoder skip, for one chunk of a prompt whose logits are needed from position `logits_from` on.

    Past the last KV source, a token reaches later ones only through window rows, W - 1 positions in each layer.
    """
    reach = geometry.window - 1
    last_source = max(geometry.kv_source_layers, default=0)

    def tokens_from(position: int) -> int:
        return len(range(max(position, positions.start), positions.stop))

    def tail(layer: int) -> Tail:
        first = logits_from - reach * (geometry.layers - 1 - layer) if layer >= last_source else 0
        return Tail(window=tokens_from(first - reach), full=tokens_from(first))

    return tuple(tail(layer) for layer in range(geometry.layers))


def last(count: int, total: int) -> slice:
    """The last `count` of `total` rows; unlike `-count:`, also right for none."""
    return slice(total - count, total)


def tiles(total: int, size: int) -> list[slice]:
    """Cuts `total` rows into runs of `size`; 0 is all of them."""
    size = size or total
    return [slice(start, start + size) for start in range(0, total, size)]
