"""Backends that route by a script. Random weights would pick all experts alike, which no real text does."""

import numpy as np
import torch
from torch import Tensor

from v41.checkpoint.geometry import Geometry
from v41.checks.bench.cache.replay import Replay
from v41.checks.bench.cache.routing import RoutingSource
from v41.checks.bench.cache.workload import SUBJECTS, synthetic_trace
from v41.engine.plan.planner import Plan
from v41.ops.cuda.backend import CudaOps
from v41.ops.cuda.tiling import tuned_tiling
from v41.ops.interface import Ops
from v41.ops.operands import Fetcher, Routing, SortedPicks
from v41.ops.reference.backend import ReferenceOps
from v41.ops.toolchain.launcher import Launcher
from v41.ops.toolchain.recording import host_call
from v41.ops.workspace import StackWorkspace
from v41.settings.switches import Switches

SEED = 0

EARLIER_ROUNDS = 1000
"""The rounds of other conversations that are replayed to get the hot-expert profile that a server starts from."""

ROUTED_TOKENS = 32_768
"""How many tokens get picks of their own. A longer conversation repeats them."""

_WINNING_LOGIT = 1e12


def earlier_profile(geometry: Geometry, plan: Plan, switches: Switches) -> np.ndarray:
    return Replay(geometry, plan, switches).profile(synthetic_trace(geometry, EARLIER_ROUNDS, SEED))


def synthetic_picks(geometry: Geometry, max_model_len: int) -> np.ndarray:
    """A conversation's picks [layers, tokens, k], on a subject that is new to `earlier_profile`."""
    source = RoutingSource(geometry.layers, geometry.experts, geometry.experts_per_token, SEED)
    return source.conversation(SUBJECTS, min(max_model_len, ROUTED_TOKENS))


class Script:
    """The picks of the next pass, at a fixed address on the device, where a captured graph finds them too."""

    def __init__(self, geometry: Geometry, most_tokens: int, device: torch.device) -> None:
        # Tokens come first, so that writing a pass's picks is one plain copy. Until then they are 0 to k - 1.
        first_experts = torch.arange(geometry.experts_per_token)
        self._picks = first_experts.repeat(most_tokens, geometry.layers, 1).to(device)
        self._layers: dict[int, int] = {}
        self._last_routed = 0, 0  # the layer, and how many rows
        self.image_biases: set[int] = set()  # by address. They route logits that have been favoured already

    def write(self, picks: np.ndarray) -> None:
        """Sets the next pass's `picks`, [layers, tokens, k]."""
        by_token = np.ascontiguousarray(picks.transpose(1, 0, 2), dtype=np.int64)
        self._picks[-len(by_token) :].copy_(torch.from_numpy(by_token))

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() == self._picks.untyped_storage().data_ptr()

    def favour(self, logits: Tensor, bias: Tensor) -> Tensor:
        """Makes the scripted experts win in `logits`. A layer is known by its router's bias, in order of first use."""
        if bias.data_ptr() in self.image_biases:
            return logits
        layer = self._layers.setdefault(bias.data_ptr(), len(self._layers))
        self._last_routed = layer, len(logits)
        return logits.scatter_(1, self._picks[-len(logits) :, layer], _WINNING_LOGIT)

    def for_all_tokens(self, routing: Routing) -> Routing:
        """Gives each token of a sharded chunk its own picks. Every rank has routed its rows by the last tokens'."""
        (layer, rows), tokens = self._last_routed, len(routing.experts)
        if rows != tokens:
            routing.experts.copy_(self._picks[-tokens:, layer].sort(dim=1).values)
        return routing


def scripted_ops(
    script: Script, geometry: Geometry, device: torch.device, launcher: Launcher | None, switches: Switches
) -> Ops:
    """The cuda backend, or without `launcher` the reference. The router still runs, but the script's picks win.

    A drafter, whose ops have another geometry, routes by itself.
    """

    class ScriptedCudaOps(CudaOps):
        def route(self, logits: Tensor, bias: Tensor, fetcher: Fetcher | None = None) -> Routing:
            if self.geometry is geometry:
                host_call(script.favour, logits, bias)
            return super().route(logits, bias, fetcher)

        def sort_picks(self, routing: Routing) -> SortedPicks:
            return super().sort_picks(host_call(script.for_all_tokens, routing))

    class ScriptedReferenceOps(ReferenceOps):
        def route(self, logits: Tensor, bias: Tensor, fetcher: Fetcher | None = None) -> Routing:
            return super().route(script.favour(logits, bias) if self.geometry is geometry else logits, bias, fetcher)

        def sort_picks(self, routing: Routing) -> SortedPicks:
            return super().sort_picks(script.for_all_tokens(routing))

    if launcher is None:
        return ScriptedReferenceOps(geometry, device)
    return ScriptedCudaOps(geometry, launcher, StackWorkspace(), switches, tuned_tiling(launcher))
