"""Runs one rank's passes: prefill chunks, and decode steps as CUDA graphs."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from v41.checkpoint.files import Checkpoint
from v41.checkpoint.progress import loading_bar
from v41.checkpoint.reader import RankReader
from v41.checkpoint.slices import share
from v41.comm.group import Group
from v41.engine.backend import choose_ops
from v41.engine.footprint import LOGIT_ROWS
from v41.engine.inputs import StepInputs
from v41.memory.engram import EngramReader
from v41.memory.kv import KvStore, Span
from v41.model.loading import WeightLoader
from v41.model.step import skipping_pass, whole_pass
from v41.model.transformer import Transformer
from v41.ops.interface import Ops
from v41.ops.operands import DECODE_ROWS
from v41.settings.switches import Switches

logger = logging.getLogger(__name__)

SLOT = 0
"""The engine holds one sequence."""


class Engine:
    """Every rank makes every call, and gets the same results. A result lasts until the next pass."""

    logit_rows = LOGIT_ROWS

    def __init__(
        self, checkpoint: Checkpoint, group: Group, ops: Ops, *, max_model_len: int, chunk: int, switches: Switches
    ) -> None:
        geometry = self._geometry = checkpoint.geometry
        self.device = group.device
        self.token_layers = 0
        self._max_model_len = max_model_len
        self._chunk = chunk
        self._switches = switches
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

        total_bytes = RankReader(checkpoint, group.rank, group.world_size).total_bytes
        with (
            loading_bar(total_bytes, "Loading weights", enabled=group.rank == 0) as advance,
            RankReader(checkpoint, group.rank, group.world_size, advance) as reader,
        ):
            weights = WeightLoader(reader, geometry, self.device).load()
        self.model = Transformer(weights, KvStore(geometry, 1, max_model_len, self.device, ops.wide), ops, group)
        engram_columns = share(geometry.engram_columns, group.rank, group.world_size)
        self._engram = EngramReader(checkpoint.engram_hash, checkpoint.engram_table, engram_columns)
        self._inputs = StepInputs(checkpoint, engram_columns, max(chunk, DECODE_ROWS), self.device)

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, group: Group, *, max_model_len: int, chunk: int, switches: Switches
    ) -> "Engine":
        """An engine on the backend that suits the group's device."""
        chunk = min(chunk, max_model_len)
        ops = choose_ops(checkpoint, group, max_model_len, chunk)
        return cls(checkpoint, group, ops, max_model_len=max_model_len, chunk=chunk, switches=switches)

    def warm_up(self) -> None:
        """Runs a prefill and each size of decode step, and captures the latter. Replaces the sequence."""
        if self.device.type != "cuda":
            return
        counted = self.token_layers
        tokens = list(range(min(self._chunk, self._geometry.vocab_size, 2 * self._geometry.window)))
        self.logits(self.prefill(tokens, 0, len(tokens), logits_from=0)[: self.logit_rows])
        capture = self._switches.cuda_graphs and self.model.group.capturable
        for count in range(1, min(DECODE_ROWS, self._max_model_len) + 1):
            self.decode([0] * count, 0)
            if capture:
                graph = torch.cuda.CUDAGraph()
                # NCCL's watchdog thread polls events meanwhile, which the default mode would take as an error.
                with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                    self._graphs[count] = graph, self._decode_pass(count)
        torch.cuda.synchronize()
        self.token_layers = counted
        if self.model.group.rank == 0:
            if capture:
                logger.info("A decode step is one CUDA graph")
            else:
                cause = "gloo cannot be captured" if self._switches.cuda_graphs else "VLLM_V41_CUDA_GRAPHS is off"
                logger.warning("Decoding without CUDA graphs, which is slow: %s", cause)

    def prefill(self, tokens: Sequence[int], start: int, stop: int, logits_from: int) -> Tensor:
        """Runs positions `start` to `stop` of the sequence `tokens`; returns the head's input from `logits_from` on.

        `logits_from` decides what the decoder may skip, so it must be the same for all chunks of a prompt.
        """
        span = self._write_inputs(tokens, start, stop, self._chunk)
        count = stop - start
        if self._switches.decoder_skip:
            tails = skipping_pass(self._geometry, span.positions, logits_from)
        else:
            tails = whole_pass(self._geometry, count)
        self.token_layers += sum(tail.full for tail in tails)
        outputs = len(range(max(start, logits_from), stop))
        self.model.ops.workspace.reset()
        return self.model.forward(self._inputs.step(count, stop, span, tails, outputs))

    def logits(self, hidden: Tensor) -> Tensor:
        """For at most `logit_rows` rows of a prefill's result. The logits last until the next call."""
        with self.model.ops.workspace.scope():
            return self.model.logits(hidden)

    def decode(self, tokens: Sequence[int], start: int) -> Tensor:
        """Runs the sequence `tokens` from `start` to its end; returns those positions' logits.

        `start` may lie within the previous step, whose later tokens are thereby forgotten.
        """
        count = len(tokens) - start
        self._write_inputs(tokens, start, len(tokens), DECODE_ROWS)
        self.token_layers += count * self._geometry.layers
        if count not in self._graphs:
            return self._decode_pass(count)
        graph, logits = self._graphs[count]
        graph.replay()
        return logits

    def close(self) -> None:
        self._graphs.clear()  # NCCL cannot shut down while a graph holds its work
        self._engram.close()

    def _decode_pass(self, count: int) -> Tensor:
        step = self._inputs.step(count, self._max_model_len, None, whole_pass(self._geometry, count), count)
        self.model.ops.workspace.reset()
        return self.model.logits(self.model.forward(step))

    def _write_inputs(self, tokens: Sequence[int], start: int, stop: int, limit: int) -> Span:
        if not 0 < stop - start <= limit or stop > self._max_model_len:
            raise ValueError(
                f"positions {start} to {stop} are not 1 to {limit} tokens within a context of {self._max_model_len}"
            )
        span = Span(SLOT, range(start, stop))
        self._inputs.write(tokens, span, self._engram.read(tokens, start, stop))
        return span
