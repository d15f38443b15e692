"""The mixture of experts: moe.cu, expert_gemv.cu and expert_gemm.cu."""

from collections.abc import Callable

import torch
from torch import Tensor

from v41.ops.cuda.base import packed, vectors
from v41.ops.cuda.matrices import MatrixOps, can_share_a_launch, kernel_for
from v41.ops.matrix import ExpertPart, Matrix, RoutedExperts
from v41.ops.operands import DECODE_ROWS, Experts, ExpertTile, Routing, SortedPicks


class MoeOps(MatrixOps):
    def experts_up(
        self, x: Tensor, routing: Routing, experts: Experts, fetch: Callable[[], Tensor] | None = None
    ) -> Tensor:
        routed, picks = experts.routed, routing.experts.numel()
        part = routed.layout.gate_up_part
        hidden = self._narrow(picks + len(x), part.layout.rows // 2)
        kernel = kernel_for("expert_up_gemv", part.layout)
        with self.workspace.scope():
            operands = self._gemv_operands(x, routing, routed, part)
            grid = self._gemv_blocks(part.layout.rows, kernel, "UP_LANES"), picks

            def multiply(slots: Tensor) -> None:
                limit, k = self.geometry.swiglu_limit, routing.experts.shape[1]
                slots = packed(slots, self.geometry.experts)
                self.launcher.launch(kernel, grid, **operands, k=k, slots=slots, limit=limit, out=hidden)

            multiply(routed.slots)
            self._shared_up_into(hidden[picks:], x, experts.shared_gate, experts.shared_up)
            if fetch is not None:
                multiply(fetch())
        return hidden

    def experts_down(self, hidden: Tensor, routing: Routing, experts: Experts) -> Tensor:
        routed, picks, shared = experts.routed, routing.experts.numel(), experts.shared_down
        part = routed.layout.down_part
        (tokens, k), width = routing.experts.shape, part.layout.rows
        out = self._wide(tokens, width)
        with self.workspace.scope():
            outputs, kernel = self._wide(picks, width), kernel_for("expert_down_gemv", part.layout)
            self.launcher.launch(
                kernel,
                (self._gemv_blocks(width, kernel, "DOWN_LANES"), picks),
                **self._gemv_operands(hidden[:picks], routing, routed, part),
                slots=packed(routed.slots, self.geometry.experts),
                out=outputs,
            )
            kernel = kernel_for("summing_gemv", shared.layout)
            self.launcher.launch(
                kernel,
                (self._blocks(width, kernel, "TILE_ROWS"),),
                **self._product(vectors(hidden[picks:], tokens, len(shared.inputs)), shared),
                rows=shared.layout.rows,
                routed=outputs,
                pick_weights=packed(routing.weights, tokens, k),
                k=k,
                out=packed(out, tokens, shared.layout.rows),
            )
        return out

    def sort_picks(self, routing: Routing) -> SortedPicks:
        (tokens, k), experts = routing.experts.shape, self.geometry.experts
        picks = SortedPicks(self._integers(tokens * k), self._integers(tokens, k), self._integers(experts + 1))
        self.launcher.launch(
            "sort_picks",
            (experts,),
            experts=packed(routing.experts, tokens, k),
            picks=tokens * k,
            order=picks.order,
            places=picks.places,
            starts=picks.starts,
        )
        return picks

    def shared_up(self, x: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        return self._shared_up_into(self._narrow(len(x), gate.layout.rows), x, gate, up)

    def tile_up(self, x: Tensor, picks: SortedPicks, tile: ExpertTile, routed: RoutedExperts) -> Tensor:
        (tokens, k), part = picks.places.shape, routed.layout.gate_up_part
        hidden = self._narrow(len(tile.places), part.layout.rows // 2)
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
        (tokens, k), part = picks.places.shape, routed.layout.down_part
        with self.workspace.scope():
            self.launcher.launch(
                "add_picks",
                (tokens,),
                outputs=self._gemm(vectors(hidden, len(tile.places), len(part.inputs)), 0, picks, tile, routed, part),
                first_place=tile.places.start,
                count=len(tile.places),
                places=packed(picks.places, tokens, k),
                weights=packed(weights, tokens, k),
                k=k,
                width=part.layout.rows,
                totals=packed(total, tokens, part.layout.rows),
            )

    def _shared_up_into(self, out: Tensor, x: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        if not can_share_a_launch(len(x), gate, up):
            with self.workspace.scope():
                self._swiglu(out, self.linear(x, gate), self.linear(x, up))
            return out
        layout, kernel = gate.layout, kernel_for("gated_gemv", gate.layout)
        self.launcher.launch(
            kernel,
            (self._blocks(layout.rows, kernel, "GATED_ROWS"), self._blocks(len(x), kernel, "TILE_TOKENS")),
            x=vectors(x, len(x), layout.columns),
            tokens=len(x),
            gate=vectors(gate.data, layout.nbytes),
            up=vectors(up.data, layout.nbytes),
            rows=layout.rows,
            columns=layout.columns,
            codebook=self._codebooks.get(layout.type),
            limit=self.geometry.swiglu_limit,
            out=packed(out, len(x), layout.rows),
        )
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

    def _quantize_rows(self, x: Tensor, part: ExpertPart) -> tuple[Tensor, Tensor]:
        rows, columns = len(x), part.layout.columns
        codes = self.workspace.take((rows, columns), torch.int8)
        scales = self._wide(rows, self._blocks(columns, "quantize_rows", "QUANTIZED_BLOCK"))
        self.launcher.launch(
            "quantize_rows",
            (self._blocks(columns, "quantize_rows"), rows),
            x=packed(x, rows, len(part.inputs)),
            first_input=part.inputs.start,
            inputs=len(part.inputs),
            columns=columns,
            codes=codes,
            scales=scales,
        )
        return codes, scales

    def _gemv_operands(
        self, x: Tensor, routing: Routing, routed: RoutedExperts, part: ExpertPart
    ) -> dict[str, Tensor | int | None]:
        tokens, k = routing.experts.shape
        if tokens > DECODE_ROWS:
            raise ValueError(f"a decode step has at most {DECODE_ROWS} rows, not {tokens}")
        codes, scales = self._quantize_rows(x, part)
        experts = packed(routing.experts, tokens, k)
        return {"x_codes": codes, "x_scales": scales, "experts": experts, **self._weights(routed, part)}

    def _gemv_blocks(self, rows: int, kernel: str, lanes: str) -> int:
        threads = self._blocks(rows, kernel, "LANE_ROWS") * self.launcher.constant(kernel, lanes)
        return self._blocks(threads, kernel)

    def _gemm(
        self, x: Tensor, k: int, picks: SortedPicks, tile: ExpertTile, routed: RoutedExperts, part: ExpertPart
    ) -> Tensor:
        """x has a row for each token, or with `k` 0 for each of the tile's picks."""
        kernel, tokens = kernel_for("expert_gemm_small", part.layout), "SMALL_TOKENS"
        if len(tile.places) > self.launcher.constant(kernel, tokens) * len(tile.experts):
            kernel, tokens = kernel_for("expert_gemm_large", part.layout), "LARGE_TOKENS"
        runs = len(tile.places) // self.launcher.constant(kernel, tokens) + min(len(tile.experts), len(tile.places))
        out = self._wide(len(tile.places), part.layout.rows)
        self.launcher.launch(
            kernel,
            (self._blocks(part.layout.rows, kernel, "GEMM_ROWS"), runs),
            x=x,
            k=k,
            first_input=part.inputs.start,
            inputs=len(part.inputs),
            order=picks.order,
            starts=packed(picks.starts, self.geometry.experts + 1)[tile.experts.start :],
            experts=len(tile.experts),
            slots=packed(routed.slots, self.geometry.experts)[tile.experts.start :],
            **self._weights(routed, part),
            out=out,
        )
        return out

    def _weights(self, routed: RoutedExperts, part: ExpertPart) -> dict[str, Tensor | int | None]:
        return {
            "arena": vectors(routed.arena, len(routed.arena)),
            "offset": part.offset,
            "rows": part.layout.rows,
            "columns": part.layout.columns,
            "codebook": self._codebooks.get(part.layout.type),
        }
