"""The router's choice of experts: route.cu."""

from torch import Tensor

from v41.ops.cuda.base import KernelOps, packed
from v41.ops.operands import Routing


class RoutingOps(KernelOps):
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
