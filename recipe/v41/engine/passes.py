"""The device's side of both kinds of pass: a prefill chunk, and a decode round, which is one CUDA graph."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from v41.engine.inputs import StepInputs
from v41.engine.sampling.inputs import SamplingInputs
from v41.engine.speculation.speculator import Speculator
from v41.memory.host_buffer import PinnedWords
from v41.memory.transfers import Copy
from v41.model.drafter import Drafter, Drafts
from v41.model.step import Step
from v41.model.transformer import Transformer
from v41.ops.operands import DECODE_ROWS
from v41.ops.sampling import MOST_DRAFTS

_LOOKUP_WORDS = 4  # two int64


@dataclass(frozen=True)
class Outcome:
    tokens: list[int]  # the accepted drafts and one more token, or only an error code of the `sample` op
    drafts: list[int]  # the drafter's proposals for the tokens after those
    confidences: list[float]


class Record:
    """A round's results in pinned host memory. Read `outcome` and `lookups` only after the device has finished."""

    def __init__(self, drafts: int, device: torch.device) -> None:
        sizes = [_LOOKUP_WORDS, 1, DECODE_ROWS, drafts, drafts]
        self._words = PinnedWords(sum(sizes), device)
        self._targets = self._words.tensor.split(sizes)
        lookups, self._accepted, self._choices, self._drafts, confidences, _ = np.split(
            self._words.array, np.cumsum(sizes)
        )
        self._lookups, self._confidences = lookups.view(np.int64), confidences.view(np.float32)

    def copies(self, lookups: Tensor, accepted: Tensor, choices: Tensor, block: Drafts | None) -> list[Copy]:
        to_lookups, to_accepted, to_choices, to_drafts, to_confidences = self._targets
        copies = [
            (to_lookups.view(torch.int64), lookups),
            (to_accepted, accepted),
            (to_choices[: len(choices)], choices),
        ]
        if block is not None:
            count = len(to_drafts)
            copies += (to_drafts, block.tokens[:count]), (to_confidences.view(torch.float32), block.confidence[:count])
        return copies

    def outcome(self) -> Outcome:
        tokens = self._choices[: self._accepted[0] + 1]
        return Outcome(tokens.tolist(), self._drafts.tolist(), self._confidences.tolist())

    def lookups(self) -> list[int]:
        """The values of `GlobalRows.lookups`."""
        return list(self._lookups.tolist())

    def close(self) -> None:
        self._words.close()


class Rounds:
    """The device's side of a round. The engine posts its inputs, and has the expert store ready around it.

    The graph fetches its inputs from host memory and writes its record there, so the host only launches it and waits.
    Nothing is rolled back: all state is addressed by position, so the next round writes over the rejected rows.
    """

    def __init__(
        self,
        model: Transformer,
        inputs: StepInputs,
        memory: Tensor,
        max_model_len: int,
        drafter: Drafter | None = None,
        adaptive_verify: bool = True,
    ) -> None:
        self.sampling = SamplingInputs(model.ops.geometry.vocab_size, memory.device)
        leads = drafter is not None and model.group.rank == 0
        self.speculator = Speculator(max_model_len, adaptive_verify) if leads else None
        self._model = model
        self._drafter = drafter
        self._inputs = inputs
        self._memory = memory
        self._max_model_len = max_model_len
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self.record = Record(0 if drafter is None else min(drafter.block, MOST_DRAFTS), memory.device)

    @property
    def nbytes(self) -> int:
        """The device memory that the rounds hold, not counting their workspace."""
        return self.sampling.nbytes

    def run(self, count: int) -> Tensor:
        """Runs a round of `count` rows, from its graph if there is one, and returns their logits."""
        if count not in self._graphs:
            with torch.inference_mode(self._memory.is_cpu):  # spares each call the bookkeeping for gradients
                return self.device_pass(count)
        graph, logits = self._graphs[count]
        graph.replay()
        return logits

    def capture(self, count: int) -> None:
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread polls events meanwhile, which the default mode would take as an error.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            self._graphs[count] = graph, self.device_pass(count)

    def device_pass(self, count: int) -> Tensor:
        model, drafter, ops, parameters = self._model, self._drafter, self._model.ops, self.sampling.parameters
        step = self._inputs.round_step(ops, count, self._max_model_len)
        ops.workspace.begin_pass(self._memory)
        self._copy(self._inputs.fetches(count) + self.sampling.fetches(count))
        with model.group.decoding():
            taps = None if drafter is None else drafter.taps(count)
            logits = model.logits(model.forward(step, taps))
            chosen = ops.sample(logits, step.rows.positions, parameters, self.sampling.constraints[:count])
            acceptance = ops.accept_drafts(chosen, step.tokens, step.rows.positions)
            block = None
            if drafter is not None and taps is not None:
                drafter.write_kv(taps, step.rows)
                block = drafter.draft(acceptance.anchor, acceptance.position, step.rows.slots[:1], parameters.draws)
        self._copy(self.record.copies(model.kv.global_rows.lookups, acceptance.accepted, chosen, block))
        return logits

    def close(self) -> None:
        self._graphs.clear()  # NCCL cannot shut down while a graph holds its work
        self.sampling.close()
        self.record.close()

    def _copy(self, copies: list[Copy]) -> None:
        self._model.ops.copy_parts([target for target, _ in copies], [source for _, source in copies])


def run_chunk(model: Transformer, drafter: Drafter | None, step: Step) -> Tensor:
    """Runs a prefill chunk, and returns the head's input. The drafter stores KV for the chunk's last window."""
    if drafter is None:
        return model.forward(step)
    taps = drafter.taps(min(model.ops.geometry.window, step.tails[max(drafter.tap_layers)].window))
    hidden = model.forward(step, taps)
    drafter.write_kv(taps, step.rows)
    return hidden
