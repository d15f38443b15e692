"""The mixture of experts: moe.cu, expert_gemv.cu and expert_gemm.cu."""

from collections.abc import Callable

import torch
from torch import Tensor

from v41.ops.cuda.base import packed, vectors
from v41.ops.cuda.matrices import MatrixOps, kernel_for
from v41.ops.matrix import ExpertPart, Matrix, RoutedExperts
from v41.ops.operands import DECODE_ROWS, Experts, ExpertTile, Routing, SortedPicks

BLOCKS_PER_EXPERT = 4
"""Share an expert's picks, so that a popular one does not finish long after the rest."""


class MoeOps(MatrixOps):
    def route(self, logits: Tensor, bias: Tensor) -> Routing:
        (tokens, count), k = logits.shape, self.geometry.experts_per_token
        routing = Routing(self._integers(tokens, k), self._wide(tokens, k))
        self.launcher.launch(
            "route",
            (tokens,),
            logits=packed(logits, tokens, self.geometry.experts),
            bias=packed(bias, count),
            expert_count=count,
            k=k,
            routed_scale=self.geometry.routed_scale,
            experts=routing.experts,
            weights=routing.weights,
        )
        return routing

    def experts_up(
        self, x: Tensor, routing: Routing, experts: Experts, fetch: Callable[[], Tensor] | None = None
    ) -> Tensor:
        routed, picks = experts.routed, routing.experts.numel()
        part = routed.layout.gate_up_part
        hidden = self._narrow(picks + len(x), part.layout.rows // 2)
        with self.workspace.scope():
            gate_up, quantized = self._wide(picks, part.layout.rows), self._quantize_rows(x, part)
            self._gemv(gate_up, quantized, routing, routed, part, routed.slots)
            self._swiglu(hidden[picks:], self.linear(x, experts.shared_gate), self.linear(x, experts.shared_up))
            if fetch is not None:
                self._gemv(gate_up, quantized, routing, routed, part, fetch())
            self._swiglu(hidden[:picks], *gate_up.chunk(2, dim=1))
        return hidden

    def experts_down(self, hidden: Tensor, routing: Routing, experts: Experts) -> Tensor:
        routed, picks = experts.routed, routing.experts.numel()
        part = routed.layout.down_part
        (tokens, k), width = routing.experts.shape, part.layout.rows
        out = self._wide(tokens, width)
        with self.workspace.scope():
            outputs = self._wide(picks + tokens, width)
            self._gemv(outputs[:picks], self._quantize_rows(hidden[:picks], part), routing, routed, part, routed.slots)
            self._linear_into(outputs[picks:], hidden[picks:, None], experts.shared_down)
            self.launcher.launch(
                "sum_experts",
                (tokens, self._blocks(width, "sum_experts")),
                outputs=outputs,
                weights=packed(routing.weights, tokens, k),
                k=k,
                width=width,
                out=out,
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
        hidden = self._narrow(len(x), gate.layout.rows)
        with self.workspace.scope():
            self._swiglu(hidden, self.linear(x, gate), self.linear(x, up))
        return hidden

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

    def _swiglu(self, out: Tensor, gates: Tensor, ups: Tensor) -> None:
        rows, width = out.shape
        self.launcher.launch(
            "swiglu",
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

    def _gemv(
        self,
        out: Tensor,
        quantized: tuple[Tensor, Tensor],
        routing: Routing,
        routed: RoutedExperts,
        part: ExpertPart,
        slots: Tensor,
    ) -> None:
        """The activations have a row for each token, or for each pick."""
        (tokens, k), (codes, scales) = routing.experts.shape, quantized
        if tokens > DECODE_ROWS:
            raise ValueError(f"a decode step has at most {DECODE_ROWS} rows, not {tokens}")
        kernel = kernel_for("expert_gemv", part.layout)
        self.launcher.launch(
            kernel,
            (self._blocks(part.layout.rows, kernel, "TILE_ROWS"), tokens * k),
            x_codes=codes,
            x_scales=scales,
            picks_per_row=tokens * k // len(codes),
            experts=packed(routing.experts, tokens, k),
            tokens=tokens,
            k=k,
            slots=packed(slots, self.geometry.experts),
            **self._weights(routed, part),
            out=out,
        )

    def _gemm(
        self, x: Tensor, k: int, picks: SortedPicks, tile: ExpertTile, routed: RoutedExperts, part: ExpertPart
    ) -> Tensor:
        """x has a row for each token, or with `k` 0 for each of the tile's picks."""
        kernel, tokens = kernel_for("expert_gemm_small", part.layout), "SMALL_TOKENS"
        if len(tile.places) > self.launcher.constant(kernel, tokens) * len(tile.experts):
            kernel, tokens = kernel_for("expert_gemm_large", part.layout), "LARGE_TOKENS"
        sharing = min(BLOCKS_PER_EXPERT, self._blocks(len(picks.places), kernel, tokens))
        out = self._wide(len(tile.places), part.layout.rows)
        self.launcher.launch(
            kernel,
            (self._blocks(part.layout.rows, kernel, "GEMM_ROWS"), sharing, len(tile.experts)),
            x=x,
            k=k,
            first_input=part.inputs.start,
            inputs=len(part.inputs),
            order=picks.order,
            starts=packed(picks.starts, self.geometry.experts + 1)[tile.experts.start :],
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
