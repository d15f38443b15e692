"""The mixture of experts: moe.cu, expert_gemv.cu and expert_gemm.cu."""

import torch
from torch import Tensor

from v41.ops.cuda.base import packed, vectors
from v41.ops.cuda.matrices import MatrixOps, kernel_for
from v41.ops.matrix import FLOAT_DTYPES, Layout, RoutedExperts
from v41.ops.operands import DECODE_ROWS, Experts, Routing

ACTIVATION_BLOCKS = 640
"""Eight blocks fill each of a V100's 80 multiprocessors."""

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

    def experts_up(self, x: Tensor, routing: Routing, experts: Experts) -> Tensor:
        layout, picks = experts.routed.layout.gate_up, routing.experts.numel()
        width = layout.rows // 2
        hidden = self._narrow(picks + len(x), width)
        with self.workspace.scope():
            routed = self._routed_into(self._wide(picks, layout.rows), x, routing, experts.routed, layout, 0)
            self._swiglu(hidden[:picks], routed[:, :width], routed[:, width:])
        with self.workspace.scope():
            self._swiglu(hidden[picks:], self.linear(x, experts.shared_gate), self.linear(x, experts.shared_up))
        return hidden

    def experts_down(self, hidden: Tensor, routing: Routing, experts: Experts) -> Tensor:
        layout, picks = experts.routed.layout, routing.experts.numel()
        (tokens, k), width = routing.experts.shape, layout.down.rows
        out = self._wide(tokens, width)
        with self.workspace.scope():
            outputs = self._wide(picks + tokens, width)
            self._routed_into(outputs[:picks], hidden[:picks], routing, experts.routed, layout.down, layout.down_offset)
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

    def _swiglu(self, out: Tensor, gates: Tensor, ups: Tensor) -> None:
        rows, width = out.shape
        self.launcher.launch(
            "swiglu",
            (min(rows, ACTIVATION_BLOCKS),),
            gates=gates,
            ups=ups,
            stride=gates.stride(0),
            rows=rows,
            width=width,
            limit=self.geometry.swiglu_limit,
            out=out,
        )

    def _routed_into(
        self, out: Tensor, x: Tensor, routing: Routing, routed: RoutedExperts, layout: Layout, offset: int
    ) -> Tensor:
        """Each pick through the matrix at `offset` in its expert's slot. x has a row for each token or each pick."""
        tokens, k = routing.experts.shape
        picks = packed(routing.experts, tokens, k)
        vectors(x, len(x), layout.columns)
        shared_arguments = {
            "picks_per_row": tokens * k // len(x),
            "arena": vectors(routed.arena, len(routed.arena)),
            "slots": packed(routed.slots, self.geometry.experts),
            "offset": offset,
            "rows": layout.rows,
            "columns": layout.columns,
            "codebook": self._codebooks.get(layout.type),
            "out": out,
        }
        with self.workspace.scope():
            if tokens <= DECODE_ROWS and layout.type not in FLOAT_DTYPES:
                kernel = kernel_for("expert_gemv", layout)
                codes, scales = self._quantize_rows(x)
                grid = (self._blocks(layout.rows, kernel, "TILE_ROWS"), tokens * k)
                self.launcher.launch(
                    kernel, grid, x_codes=codes, x_scales=scales, experts=picks, tokens=tokens, k=k, **shared_arguments
                )
            else:
                kernel, tile = kernel_for("expert_gemm_small", layout), "SMALL_TOKENS"
                if tokens * k > self.launcher.constant(kernel, tile) * self.geometry.experts:
                    kernel, tile = kernel_for("expert_gemm_large", layout), "LARGE_TOKENS"
                order, starts = self._group_picks(picks)
                sharing = min(BLOCKS_PER_EXPERT, self._blocks(tokens, kernel, tile))
                gemm_grid = (self._blocks(layout.rows, kernel, "GEMM_ROWS"), sharing, self.geometry.experts)
                self.launcher.launch(kernel, gemm_grid, x=x, order=order, starts=starts, **shared_arguments)
        return out

    def _quantize_rows(self, x: Tensor) -> tuple[Tensor, Tensor]:
        rows, columns = x.shape
        codes = self.workspace.take(x.shape, torch.int8)
        scales = self._wide(rows, self._blocks(columns, "quantize_rows", "QUANTIZED_BLOCK"))
        grid = (self._blocks(columns, "quantize_rows"), rows)
        self.launcher.launch("quantize_rows", grid, x=x, columns=columns, codes=codes, scales=scales)
        return codes, scales

    def _group_picks(self, picks: Tensor) -> tuple[Tensor, Tensor]:
        experts = self.geometry.experts
        order, starts = self._integers(picks.numel()), self._integers(experts + 1)
        self.launcher.launch("group_picks", (experts,), experts=picks, picks=picks.numel(), order=order, starts=starts)
        return order, starts
