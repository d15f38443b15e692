"""The router's choice of experts: route.cu and lane.cu."""

from torch import Tensor

from v41.ops.cuda.base import KernelOps, contiguous
from v41.ops.operands import SEQUENCE_ROWS, Fetcher, Routing
from v41.ops.toolchain.arguments import Argument


class RoutingOps(KernelOps):
    def route(self, logits: Tensor, bias: Tensor, fetcher: Fetcher | None = None) -> Routing:
        (tokens, count), k = logits.shape, self.geometry.experts_per_token
        routing = Routing(self._integers(tokens, k), self._floats(tokens, k))
        arguments: dict[str, Argument] = {
            "logits": contiguous(logits, tokens, self.geometry.experts),
            "bias": contiguous(bias, count),
            "expert_count": count,
            "k": k,
            "routed_scale": self.geometry.routed_scale,
            "experts": routing.experts,
            "weights": routing.weights,
        }
        if fetcher is not None and tokens <= SEQUENCE_ROWS:
            grid = (self.launcher.constant("route_and_fetch", "FETCH_BLOCKS"),)
            self.launcher.launch("route_and_fetch", grid, tokens=tokens, **arguments, **fetcher.kernel_arguments)
            return routing
        # Each block of the fused kernel routes every token, so several sequences are quicker with a block a token.
        self.launcher.launch("route", (tokens,), **arguments)
        if fetcher is not None:
            fetcher.fetch(routing.experts)
        return routing
