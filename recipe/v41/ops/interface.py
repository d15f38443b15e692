"""The ops of the forward pass. The letters are those of docs/model.md.

Tensors are FP32 unless marked. Activations marked FP16 are bounded by a norm or a clamp; the reference keeps them FP32.
Results come from the backend's workspace, and last until the scope that was open at the call closes. A cache is
FP16 [slots, capacity, n] with row j at j % capacity. One of global rows may be packed instead: uint8 [slots, capacity,
packed bytes], which changes no bit of any result.
"""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Self

import torch
from torch import Tensor

from v41.checkpoint.geometry import Geometry
from v41.ops.drafting import DraftingOps
from v41.ops.matrix import Matrix, RoutedExperts
from v41.ops.operands import (
    Experts,
    ExpertTile,
    Fetcher,
    HotLatents,
    Mixer,
    PagedPool,
    ResidualStream,
    Rounding,
    Routing,
    Rows,
    Selection,
    SortedPicks,
    SublayerInput,
)
from v41.ops.sampling import SamplingOps
from v41.ops.workspace import Workspace

GAVE_UP = -1


class Ops(SamplingOps, DraftingOps):
    geometry: Geometry
    workspace: Workspace
    accum_dtype: torch.dtype  # the dtype that "FP32" stands for here: tests also run the reference in FP64
    activation_dtype: torch.dtype

    def with_geometry(self, geometry: Geometry) -> Self:
        """The same backend and workspace, for another model."""
        other = copy.copy(self)
        other.geometry = geometry
        return other

    def warming_up(self) -> AbstractContextManager[None]:
        """A context for a short prefill. At its end, the backend loads what a long one would need for its matrices."""
        return nullcontext()

    @abstractmethod
    def copy_parts(self, targets: Sequence[Tensor], sources: Sequence[Tensor], clock: Tensor | None = None) -> None:
        """Copies one to five contiguous tensors of whole 32-bit words. Either side may be pinned host memory.

        `clock`, int64 [1], gets the device's time in nanoseconds.
        """

    @abstractmethod
    def copy_when_ready(self, target: Tensor, source: Tensor, ready: Tensor, timeout: int, waited: Tensor) -> None:
        """Copies one tensor once another thread has set `ready`, int32 [1], or after `timeout` nanoseconds.

        `waited`, int64 [1], sums the waits in nanoseconds. If one runs out it becomes GAVE_UP, and none waits again.
        """

    # Matrices

    @abstractmethod
    def linear(self, x: Tensor, weight: Matrix, out: Tensor | None = None) -> Tensor:
        """weight · x for FP16 x [T, in]; gives [T, out], in `out` if there is one."""

    @abstractmethod
    def linear_pair(self, x: Tensor, first: Matrix, second: Matrix) -> tuple[Tensor, Tensor]:
        """`linear` with each of two weights. In a round, it gives the same bits as two calls."""

    @abstractmethod
    def grouped_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        """For FP16 x [T, groups, in], each group through its own rows of `weight`; gives FP16 [T, out]."""

    @abstractmethod
    def dequantize(self, matrix: Matrix) -> Tensor:
        """The whole matrix, FP16."""

    @abstractmethod
    def embed(self, table: Matrix, tokens: Tensor, first_token: int) -> Tensor:
        """Rows [T, D] for int32 `tokens`, from a table that starts at `first_token`; zeros for tokens outside it.

        The table may lie in registered host memory.
        """

    # The residual stream

    @abstractmethod
    def expand_stream(self, embedding: Tensor, stream: ResidualStream) -> None:
        """Starts `stream` as four copies of `embedding` [T, D], with the mix (1, 0, 0, 0)."""

    @abstractmethod
    def mix_stream(self, stream: ResidualStream, mixer: Mixer, sublayer: SublayerInput) -> None:
        """Computes the input and the mixing coefficients of `mixer`'s sublayer, and writes them to `sublayer`."""

    @abstractmethod
    def update_stream(self, stream: ResidualStream, y: Tensor, coefficients: Tensor) -> None:
        """Mixes the copies, adds a sublayer's output `y` [T, D], and makes `pre` the pending mix. In place."""

    @abstractmethod
    def advance_stream(self, stream: ResidualStream, y: Tensor, mixer: Mixer, sublayer: SublayerInput) -> None:
        """`update_stream` by the coefficients in `sublayer`, then `mix_stream` into it, with the same bits."""

    @abstractmethod
    def collapse_stream(self, stream: ResidualStream, norm: Tensor) -> Tensor:
        """The head's FP16 input [T, D]."""

    @abstractmethod
    def engram_update(self, stream: ResidualStream, keys_and_value: Tensor, gate: Tensor) -> None:
        """Adds the value of `keys_and_value` [T, 5, D] to each copy, gated by its key and `gate` [4, D]. In place."""

    # Norm, RoPE and rounding

    @abstractmethod
    def rms_norm(self, x: Tensor, norm: Tensor) -> Tensor:
        """Norm(x) for x [T, n], FP16."""

    @abstractmethod
    def rotate(self, x: Tensor, rows: Rows, frequencies: Tensor, rounding: Rounding) -> Tensor:
        """rounding(R_p(x)) for x [T, heads, n], FP16."""

    @abstractmethod
    def store_rows(
        self, cache: Tensor, x: Tensor, norm: Tensor, rows: Rows, ratio: int, frequencies: Tensor, rounding: Rounding
    ) -> None:
        """Each token that completes a group j of `ratio` stores rounding(R_{ratio·j}(Norm(x))) as row j."""

    @abstractmethod
    def store_and_norm(
        self,
        cache: Tensor,
        x: Tensor,
        norm: Tensor,
        rows: Rows,
        ratio: int,
        frequencies: Tensor,
        rounding: Rounding,
        other: Tensor,
        other_norm: Tensor,
    ) -> Tensor:
        """`store_rows`, and the `rms_norm` of `other` [T, n], with the same bits."""

    @abstractmethod
    def pool_pairs(self, values: Tensor, gates: Tensor, rows: Rows, waiting: Tensor) -> Tensor:
        """The compressor's pooling [T, d]: at an odd position that of the pair, at an even one its own `values`.

        `waiting` is an FP32 ring [slots, capacity, 2, d] of (value, gate) by position. It supplies a partner from an
        earlier pass, and takes the last `capacity` tokens of each sequence, so that any of those can be returned to.
        """

    # The indexer. A token sees n = (p + 1) // ratio rows. Its *columns* are those rows or, given `candidates`
    # (int32 [T, Kb], rising, padded with -1), the rows below n in those blocks, in order.

    @abstractmethod
    def index_scores(
        self,
        queries: Tensor,
        weights: Tensor,
        keys: Tensor,
        rows: Rows,
        ratio: int,
        candidates: Tensor | None,
        out: Tensor,
    ) -> None:
        """Writes the score of each token's columns to the start of its row of `out`, and leaves the rest alone.

        `queries` is FP16 [T, Hi, di], `weights` [T, Hi] is ω before its scaling, and `keys` is a cache.
        """

    @abstractmethod
    def pick_candidates(self, scores: Tensor, rows: Rows, ratio: int, out: Tensor) -> None:
        """Writes each token's best blocks, the newest among them, to `out` int32 [T, Kb]: rising, padded with -1."""

    @abstractmethod
    def select_rows(self, scores: Tensor, rows: Rows, ratio: int, candidates: Tensor | None, out: Tensor) -> None:
        """Writes the rows of each token's best columns to `out` int32 [T, K]: rising, padded with -1."""

    # The host pool

    @abstractmethod
    def move_rows(
        self, memory: Tensor, strips: Tensor, pool: PagedPool, positions: range, origins: Rows | None, outward: bool
    ) -> None:
        """Copies the rows that `positions` complete from uint8 `memory` [slots, bytes] to the pool's pages, or back.

        `strips` is int64 [n, Strip]. Without `origins` the rows are the first slot's. With them, `positions` count
        from each origin's position, in its slot.
        """

    @abstractmethod
    def gather_latents(self, latents: HotLatents, indices: Tensor, rows: Rows, ratio: int, out: Tensor) -> None:
        """Copies the latents of `indices` [T, K] to `out` [T, K, packed bytes], skips -1, and caches older rows."""

    # Attention

    @abstractmethod
    def attend(
        self,
        queries: Tensor,
        sinks: Tensor,
        window: Tensor,
        selection: Selection | None,
        rows: Rows,
        frequencies: Tensor,
    ) -> Tensor:
        """R_p(`queries`) [T, heads, d] attend to the cache `window` and to `selection`; gives R_p⁻¹(o), FP16."""

    # The mixture of experts

    @abstractmethod
    def route(self, logits: Tensor, bias: Tensor, fetcher: Fetcher | None = None) -> Routing:
        """Each token's experts and their weights, from the router's `logits` [T, E]. `fetcher` makes them resident."""

    # A decode step's experts, all at once. F and D stand for this rank's share of them.

    @abstractmethod
    def experts_up(self, x: Tensor, routing: Routing, experts: Experts) -> Tensor:
        """The FP16 SwiGLU outputs [T·k + T, F]: k rows for each token, then the shared expert's T rows."""

    @abstractmethod
    def experts_down(self, hidden: Tensor, routing: Routing, experts: Experts) -> Tensor:
        """For FP16 `hidden` [T·k + T, F], the weighted sum [T, D]: by rising expert, the shared one last."""

    # A prefill's experts, a tile at a time. Where the tiles are cut changes no bit of the result.

    @abstractmethod
    def sort_picks(self, routing: Routing) -> SortedPicks: ...

    @abstractmethod
    def shared_up(self, x: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        """The shared expert's FP16 SwiGLU output [T, F]."""

    @abstractmethod
    def tile_up(self, x: Tensor, picks: SortedPicks, tile: ExpertTile, routed: RoutedExperts) -> Tensor:
        """The FP16 SwiGLU outputs of the tile's picks, [rows, F]."""

    @abstractmethod
    def tile_down(
        self,
        hidden: Tensor,
        weights: Tensor,
        picks: SortedPicks,
        tile: ExpertTile,
        routed: RoutedExperts,
        total: Tensor,
    ) -> None:
        """Adds the outputs for FP16 `hidden` [rows, F], times `weights` [T, k], to `total` [T, D], in order."""
