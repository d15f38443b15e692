"""The mixture of experts: moe.cu, expert_gemv.cu and expert_gemm.cu."""

from gguf import GGMLQuantizationType as Type
from torch import Tensor

from v41.ops.cuda.base import contiguous, vectors
from v41.ops.cuda.matrices import MatrixOps, kernel_for
from v41.ops.matrix import ExpertPart, Layout, Matrix, RoutedExperts
from v41.ops.operands import Experts, ExpertTile, Routing, SortedPicks
from v41.ops.rounds import ROUND_ROWS
from v41.ops.toolchain.arguments import Argument

SHARED_BESIDE_ROUTED = Type.Q5_K
"""The one type of shared expert that can run in the routed experts' launch: `SharedFormat` in expert_gemv.cu."""


def _run_beside(part: ExpertPart, *shared: Matrix) -> bool:
    """Whether the shared expert's matrices can run in the launch of that routed part."""
    layout = Layout(SHARED_BESIDE_ROUTED, part.layout.rows // len(shared), part.layout.columns)
    return all((each.layout, each.inputs) == (layout, part.inputs) for each in shared)


def _bytes_of(matrix: Matrix | None) -> Tensor | None:
    return None if matrix is None else vectors(matrix.data, matrix.layout.nbytes)


class MoeOps(MatrixOps):
    def experts_up(self, x: Tensor, routing: Routing, experts: Experts) -> Tensor:
        shared = experts.shared_gate, experts.shared_up
        if _run_beside(experts.routed.layout.gate_up_part, *shared):
            return self.routed_up(x, routing, experts.routed, *shared)
        hidden = self.routed_up(x, routing, experts.routed)
        self._shared_up_into(hidden[-len(x) :], x, *shared)
        return hidden

    def experts_down(self, hidden: Tensor, routing: Routing, experts: Experts) -> Tensor:
        part, tokens = experts.routed.layout.down_part, len(routing.experts)
        outputs = self._floats(len(hidden), part.layout.rows)
        if _run_beside(part, experts.shared_down):
            return self.routed_down(hidden, routing, experts.routed, outputs, experts.shared_down)
        self._linear_into(outputs[-tokens:], hidden[-tokens:, None], experts.shared_down)
        return self.routed_down(hidden, routing, experts.routed, outputs)

    def routed_up(
        self, x: Tensor, routing: Routing, routed: RoutedExperts, gate: Matrix | None = None, up: Matrix | None = None
    ) -> Tensor:
        """`experts_up`'s launch. Without the shared expert's `gate` and `up`, it leaves those rows unwritten."""
        part, picks = routed.layout.gate_up_part, routing.experts.numel()
        kernel, rows = kernel_for("expert_up_gemv", part.layout), part.layout.rows
        hidden = self._halves(picks + len(x), rows // 2)
        shared_blocks = 0 if gate is None else self._blocks(rows, kernel, "THIN_ROWS")
        shared_blocks *= self._blocks(len(x), kernel, "FRAGMENT_TOKENS")
        self.launcher.launch(
            kernel,
            (shared_blocks + picks * self._gemv_tiles(rows, kernel, "UP_LANES"),),
            x=vectors(x, len(routing.experts), part.layout.columns),
            **self._gemv_operands(routing, routed, part),
            shared_gate=_bytes_of(gate),
            shared_up=_bytes_of(up),
            limit=self.geometry.swiglu_limit,
            out=hidden,
        )
        return hidden

    def routed_down(
        self, hidden: Tensor, routing: Routing, routed: RoutedExperts, outputs: Tensor, down: Matrix | None = None
    ) -> Tensor:
        """`experts_down`'s launch. Without the shared expert's `down`, the last rows of `outputs` hold its results."""
        part, (tokens, k) = routed.layout.down_part, routing.experts.shape
        kernel, rows, picks = kernel_for("expert_down_gemv", part.layout), part.layout.rows, tokens * k
        out, tiles = self._floats(tokens, rows), self._gemv_tiles(rows, kernel, "DOWN_LANES")
        shared_blocks = 0 if down is None else self.launcher.constant(kernel, "DOWN_SHARED_BLOCKS")
        shared_blocks *= self._blocks(tokens, kernel, "FRAGMENT_TOKENS")
        self.launcher.launch(
            kernel,
            (tiles * (shared_blocks + picks),),
            x=vectors(hidden, picks + tokens, len(part.inputs)),
            first_input=part.inputs.start,
            inputs=len(part.inputs),
            **self._gemv_operands(routing, routed, part),
            shared_down=_bytes_of(down),
            pick_weights=contiguous(routing.weights, tokens, k),
            outputs=contiguous(outputs, picks + tokens, rows),
            arrivals=self._counters(tiles),
            out=out,
        )
        return out

    def sort_picks(self, routing: Routing) -> SortedPicks:
        (tokens, k), experts = routing.experts.shape, self.geometry.experts
        picks = SortedPicks(self._integers(tokens * k), self._integers(tokens, k), self._integers(experts + 1))
        self.launcher.launch(
            "sort_picks",
            (experts,),
            experts=contiguous(routing.experts, tokens, k),
            picks=tokens * k,
            sorted_ids=picks.sorted_ids,
            rows=picks.rows,
            starts=picks.starts,
        )
        return picks

    def shared_up(self, x: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        return self._shared_up_into(self._halves(len(x), gate.layout.rows), x, gate, up)

    def tile_up(self, x: Tensor, picks: SortedPicks, tile: ExpertTile, routed: RoutedExperts) -> Tensor:
        (tokens, k), part = picks.rows.shape, routed.layout.gate_up_part
        hidden = self._halves(len(tile.rows), part.layout.rows // 2)
        with self.workspace.scope():
            gate_up = self._gemm(vectors(x, tokens, len(part.inputs)), k, picks, tile, routed, part)
            self._swiglu(hidden, *gate_up.chunk(2, dim=1))
        return hidden

    def tile_down(
        self,
        hidden: Tensor,
        weights: Tensor,
        picks: SortedPicks,
        tile: ExpertTile,
        routed: RoutedExperts,
        total: Tensor,
    ) -> None:
        (tokens, k), part = picks.rows.shape, routed.layout.down_part
        with self.workspace.scope():
            self.launcher.launch(
                "add_picks",
                (tokens,),
                outputs=self._gemm(vectors(hidden, len(tile.rows), len(part.inputs)), 0, picks, tile, routed, part),
                first_row=tile.rows.start,
                count=len(tile.rows),
                rows=contiguous(picks.rows, tokens, k),
                weights=contiguous(weights, tokens, k),
                k=k,
                width=part.layout.rows,
                totals=contiguous(total, tokens, part.layout.rows),
            )

    def _shared_up_into(self, out: Tensor, x: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        with self.workspace.scope():
            self._swiglu(out, *self.linear_pair(x, gate, up))
        return out

    def _swiglu(self, out: Tensor, gates: Tensor, ups: Tensor) -> None:
        rows, width = out.shape
        self.launcher.launch(
            "activate",
            (min(rows, self._activation_blocks),),
            gates=gates,
            ups=ups,
            stride=gates.stride(0),
            rows=rows,
            width=width,
            limit=self.geometry.swiglu_limit,
            out=out,
        )

    def _gemv_operands(self, routing: Routing, routed: RoutedExperts, part: ExpertPart) -> dict[str, Argument]:
        tokens, k = routing.experts.shape
        if tokens > ROUND_ROWS:
            raise ValueError(f"a round has at most {ROUND_ROWS} rows, not {tokens}")
        return self._weights(routed, part) | {
            "tokens": tokens,
            "experts": contiguous(routing.experts, tokens, k),
            "k": k,
            "picks_at_once": self._tiling.picks_at_once,
            "slots": contiguous(routed.slots, self.geometry.experts),
        }

    def _gemv_tiles(self, rows: int, kernel: str, lanes: str) -> int:
        threads = self._blocks(rows, kernel, "LANE_ROWS") * self.launcher.constant(kernel, lanes)
        return self._blocks(threads, kernel)

    def _gemm(
        self, x: Tensor, k: int, picks: SortedPicks, tile: ExpertTile, routed: RoutedExperts, part: ExpertPart
    ) -> Tensor:
        """Launches a tile's grouped GEMM. x has a row for each token, or with `k` 0 for each of the tile's picks."""
        kernel, rows = kernel_for("expert_gemm_thin", part.layout), part.layout.rows

        def most_runs(tokens: str) -> int:
            return len(tile.rows) // self.launcher.constant(kernel, tokens) + min(len(tile.experts), len(tile.rows))

        # The two kernels add in different orders, so the whole chunk decides, and not the tile.
        if len(picks.sorted_ids) <= self.launcher.constant(kernel, "THIN_MEAN_PICKS") * self.geometry.experts:
            items = self._blocks(rows, kernel, "THIN_ROWS") * most_runs("THIN_TOKENS")
            grid = min(items, self._on_card(self._tiling.thin_expert_blocks)), 1
        else:
            kernel = kernel_for("expert_gemm_large", part.layout)
            grid = self._blocks(rows, kernel, "GEMM_ROWS"), most_runs("LARGE_TOKENS")
        out = self._floats(len(tile.rows), part.layout.rows)
        self.launcher.launch(
            kernel,
            grid,
            x=x,
            k=k,
            first_input=part.inputs.start,
            inputs=len(part.inputs),
            sorted_ids=picks.sorted_ids,
            starts=contiguous(picks.starts, self.geometry.experts + 1)[tile.experts.start :],
            experts=len(tile.experts),
            slots=contiguous(routed.slots, self.geometry.experts)[tile.experts.start :],
            **self._weights(routed, part),
            out=out,
        )
        return out

    def _weights(self, routed: RoutedExperts, part: ExpertPart) -> dict[str, Argument]:
        return {
            "arena": vectors(routed.arena, len(routed.arena)),
            "offset": part.offset,
            "rows": part.layout.rows,
            "columns": part.layout.columns,
            "codebook": self._codebooks.get(part.layout.type),
        }
