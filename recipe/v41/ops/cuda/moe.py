"""The mixture of experts: moe.cu, expert_gemv.cu and expert_gemm.cu."""

from collections.abc import Mapping
from functools import partial

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from v41.ops.cuda.base import bytes_of, contiguous, vectors
from v41.ops.cuda.matrices import MatrixOps, kernel_for
from v41.ops.matrix import ExpertPart, Layout, Matrix, RoutedExperts
from v41.ops.operands import Experts, ExpertTile, Routing, SortedPicks
from v41.ops.rounds import ROUND_ROWS
from v41.ops.toolchain.arguments import Argument

SHARED_BESIDE_ROUTED = Type.Q5_K
"""The one type of shared expert that can run in the routed experts' launch: `SharedFormat` in expert_gemv.cu."""

DP4A_MEAN_PICKS = 5
"""The most mean picks for each expert at which a chunk uses only dp4a: too few are popular to fill a launch."""

FEW_MEAN_PICKS = 12
UNPOPULAR_PICKS = 14
"""Up to that mean, dp4a takes the experts with up to so many picks. With more, the tensor cores are faster."""

MEDIUM_MEAN_PICKS = 20
"""The most at which the medium tile takes the short runs. With more, they are too few for a launch of their own."""

QUANTIZE_ONCE_PICKS = 96
"""From this many picks on, a launch of its own rounds x to 8 bits. For fewer, it costs more than the blocks save."""


def _run_beside(part: ExpertPart, *shared: Matrix) -> bool:
    """Whether the shared expert's matrices can run in the launch of that routed part."""
    layout = Layout(SHARED_BESIDE_ROUTED, part.layout.rows // len(shared), part.layout.columns)
    return all((each.layout, each.inputs) == (layout, part.inputs) for each in shared)


def _most_runs(tile: ExpertTile, length: int, least: int = 1, above: int = 0) -> int:
    """A bound on the runs of `least` to `length` picks, among the tile's experts with more than `above` picks.

    Only an expert's last run may be part full.
    """
    experts = min(len(tile.experts), len(tile.rows) // max(least, above + 1))
    return (len(tile.rows) + experts * (length - least)) // length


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
        tiles, shared_blocks = self._gemv_grid(rows, len(x), kernel, "UP_LANES")
        with self.workspace.scope():
            self.launcher.launch(
                kernel,
                (tiles, picks + (0 if gate is None else shared_blocks)),
                **self._activations(vectors(x, len(routing.experts), part.layout.columns), picks, part),
                **self._gemv_operands(routing, routed, part),
                shared_gate=bytes_of(gate),
                shared_up=bytes_of(up),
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
        out, (tiles, shared_blocks) = self._floats(tokens, rows), self._gemv_grid(rows, tokens, kernel, "DOWN_LANES")
        with self.workspace.scope():
            self.launcher.launch(
                kernel,
                (tiles, picks + (0 if down is None else shared_blocks)),
                **self._activations(vectors(hidden, picks + tokens, len(part.inputs)), picks, part),
                first_input=part.inputs.start,
                inputs=len(part.inputs),
                **self._gemv_operands(routing, routed, part),
                shared_down=bytes_of(down),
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
        x = vectors(x, tokens, len(part.inputs))
        operands: dict[str, Argument] = {
            **self._tile_operands(picks, tile, routed, part),
            "k": k,
            "sorted_ids": picks.sorted_ids,
            "limit": self.geometry.swiglu_limit,
            "hidden": hidden,
        }
        self._by_dp4a("expert_gemm_few_up", "UP_LANES", x, picks, tile, part, operands)
        self._by_tensor_cores(x, k, picks, tile, part, operands | {"first_input": 0, "inputs": x.shape[1], "out": None})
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
        x = vectors(hidden, len(tile.rows), len(part.inputs))
        with self.workspace.scope():
            outputs = self._floats(len(tile.rows), part.layout.rows)
            operands: dict[str, Argument] = {
                **self._tile_operands(picks, tile, routed, part),
                "first_input": part.inputs.start,
                "inputs": len(part.inputs),
                "out": outputs,
            }
            self._by_dp4a("expert_gemm_few_down", "DOWN_LANES", x, picks, tile, part, operands)
            unused: dict[str, Argument] = {"k": 0, "sorted_ids": None, "limit": 0.0, "hidden": None}
            self._by_tensor_cores(x, 1, picks, tile, part, operands | unused)
            self.launcher.launch(
                "add_picks",
                (tokens,),
                outputs=outputs,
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

    def _gemv_grid(self, rows: int, tokens: int, kernel: str, lanes: str) -> tuple[int, int]:
        """The tiles of weight rows, and how many blocks the shared expert needs for each."""
        tile_rows = self._quantized_tile_rows(kernel, lanes)
        shared_blocks = self._blocks(tile_rows, kernel, "THIN_ROWS") * self._blocks(tokens, kernel, "FRAGMENT_TOKENS")
        return -(-rows // tile_rows), shared_blocks

    def _quantized_tile_rows(self, kernel: str, lanes: str) -> int:
        constant = partial(self.launcher.constant, kernel)
        return constant("QUANTIZED_THREADS") // constant(lanes) * constant("LANE_ROWS")

    def _activations(self, x: Tensor, picks: int, part: ExpertPart) -> dict[str, Argument]:
        """x as the dp4a kernels take it. Who rounds it changes no bit."""
        if picks < QUANTIZE_ONCE_PICKS:
            return {"x": x, "x_codes": None, "x_scales": None}
        codes, scales = self._quantized_scratch(len(x), part)
        columns = part.layout.columns
        self.launcher.launch(
            "quantize_rows",
            (self._blocks(self._blocks(columns, "quantize_rows", "VECTOR"), "quantize_rows"), len(x)),
            x=x,
            first_input=part.inputs.start,
            inputs=len(part.inputs),
            columns=columns,
            codes=codes,
            scales=scales,
        )
        return {"x": x, "x_codes": codes, "x_scales": scales}

    def _quantized_scratch(self, rows: int, part: ExpertPart) -> tuple[Tensor, Tensor]:
        columns = part.layout.columns
        codes = self.workspace.take((rows, columns), torch.int8)
        return codes, self._floats(rows, self._blocks(columns, "quantize_rows", "GROUP"))

    def _has_at_most(self, picks: SortedPicks, mean_picks: int) -> bool:
        """This chooses among kernels that give other bits, so the whole chunk decides, and not the tile."""
        return len(picks.sorted_ids) <= mean_picks * self.geometry.experts

    def _most_picks_by_dp4a(self, picks: SortedPicks) -> int:
        """An expert with up to so many picks is multiplied by dp4a, and one with more by the tensor cores."""
        if self._has_at_most(picks, DP4A_MEAN_PICKS):
            return len(picks.sorted_ids)
        return UNPOPULAR_PICKS if self._has_at_most(picks, FEW_MEAN_PICKS) else 0

    def _by_dp4a(
        self,
        stem: str,
        lanes: str,
        x: Tensor,
        picks: SortedPicks,
        tile: ExpertTile,
        part: ExpertPart,
        operands: Mapping[str, Argument],
    ) -> None:
        kernel, few_picks = kernel_for(stem, part.layout), self._most_picks_by_dp4a(picks)
        if not few_picks:
            return
        row_tiles = -(-part.layout.rows // self._quantized_tile_rows(kernel, lanes))
        items = row_tiles * _most_runs(tile, self.launcher.constant(kernel, "FEW_PICKS"))
        with self.workspace.scope():
            grid = (min(items, self._on_card(self._tiling.thin_expert_blocks)),)
            activations = self._activations(x, len(tile.rows), part)
            self.launcher.launch(
                kernel, grid, items=items, few_picks=few_picks, experts=len(tile.experts), **activations, **operands
            )

    def _by_tensor_cores(
        self,
        x: Tensor,
        picks_per_row: int,
        picks: SortedPicks,
        tile: ExpertTile,
        part: ExpertPart,
        operands: Mapping[str, Argument],
    ) -> None:
        rows, experts, few_picks = part.layout.rows, len(tile.experts), self._most_picks_by_dp4a(picks)
        if few_picks >= len(picks.sorted_ids):
            return
        large, medium = kernel_for("expert_gemm_large", part.layout), kernel_for("expert_gemm_medium", part.layout)
        with_medium = not few_picks and self._has_at_most(picks, MEDIUM_MEAN_PICKS)
        least = self.launcher.constant(medium, "MEDIUM_TOKENS") + 1 if with_medium else 1
        with self.workspace.scope():
            # Unused, but a workspace that was sized on this chunk must also hold a shorter one, which uses dp4a.
            self._quantized_scratch(min(len(x), FEW_MEAN_PICKS * self.geometry.experts // picks_per_row), part)
        if runs := _most_runs(tile, self.launcher.constant(large, "LARGE_TOKENS"), least, few_picks):
            grid = self._blocks(rows, large, "GEMM_ROWS"), runs
            self.launcher.launch(
                large, grid, x=x, experts=experts, with_short=not with_medium, few_picks=few_picks, **operands
            )
        if with_medium:
            self.launcher.launch(medium, (self._blocks(rows, medium, "MEDIUM_ROWS"), experts), x=x, **operands)

    def _tile_operands(
        self, picks: SortedPicks, tile: ExpertTile, routed: RoutedExperts, part: ExpertPart
    ) -> dict[str, Argument]:
        return self._weights(routed, part) | {
            "starts": contiguous(picks.starts, self.geometry.experts + 1)[tile.experts.start :],
            "slots": contiguous(routed.slots, self.geometry.experts)[tile.experts.start :],
        }

    def _weights(self, routed: RoutedExperts, part: ExpertPart) -> dict[str, Argument]:
        return {
            "arena": vectors(routed.arena, len(routed.arena)),
            "offset": part.offset,
            "rows": part.layout.rows,
            "columns": part.layout.columns,
            "codebook": self._codebooks.get(part.layout.type),
        }
