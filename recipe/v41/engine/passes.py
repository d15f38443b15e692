"""The device's side of both kinds of pass: a prefill chunk, and a decode round, which is one CUDA graph."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from v41.engine.inputs import StepInputs
from v41.engine.sampling.inputs import SamplingInputs
from v41.memory.host_buffer import PinnedWords
from v41.memory.transfers import Copy
from v41.model.drafter import Drafter, Drafts
from v41.model.step import Step
from v41.model.transformer import Transformer
from v41.ops.operands import SEQUENCE_ROWS
from v41.ops.rounds import as_round
from v41.ops.sampling import MOST_DRAFTS

_TWO_INT64 = 4  # in words


@dataclass(frozen=True)
class Outcome:
    """What a round gave one sequence."""

    tokens: list[int]  # the accepted drafts and one more token, or only an error code of the `sample` op
    drafts: list[int]  # the drafter's proposals for the tokens after those
    confidences: list[float]


class Record:
    """A round's results in pinned host memory. Read them only after the device has finished."""

    def __init__(self, slots: int, block: int, device: torch.device) -> None:
        sizes = [_TWO_INT64, slots, slots * SEQUENCE_ROWS, slots * block, slots * block]
        self._words = PinnedWords(sum(sizes), device)
        self._targets = self._words.tensor.split(sizes)
        lookups, self._accepted, self._choices, drafts, confidences, _ = np.split(self._words.array, np.cumsum(sizes))
        self._lookups = lookups.view(np.int64)
        self._clock_words = PinnedWords(_TWO_INT64, device)
        self._times = self._clock_words.array.view(np.int64)
        self.began, self.ended = self._clock_words.tensor.view(torch.int64).split(1)
        self._drafts = drafts.reshape(slots, block)[:, :MOST_DRAFTS]
        self._confidences = confidences.view(np.float32).reshape(slots, block)[:, :MOST_DRAFTS]

    def copies(self, lookups: Tensor, accepted: Tensor, choices: Tensor, drafts: Drafts | None) -> list[Copy]:
        sources = [lookups, accepted, choices, *(() if drafts is None else (drafts.tokens, drafts.confidence))]
        return [
            (target.view(torch.float32 if source.is_floating_point() else source.dtype)[: len(source)], source)
            for target, source in zip(self._targets, sources, strict=False)
        ]

    def outcomes(self, rows: Sequence[int]) -> list[Outcome]:
        """For sequences with so many `rows` each."""
        accepted, choices = self._accepted.tolist(), self._choices.tolist()
        each = zip(
            accumulate(rows[:-1], initial=0), accepted, self._drafts.tolist(), self._confidences.tolist(), strict=False
        )
        return [
            Outcome(choices[first : first + count + 1], drafts, confidences)
            for first, count, drafts, confidences in each
        ]

    def lookups(self) -> list[int]:
        """The values of `GlobalRows.lookups`."""
        return list(self._lookups.tolist())

    def times(self) -> list[int]:
        """When the round's first and last kernels ran, in nanoseconds of the device's clock."""
        return list(self._times.tolist())

    def close(self) -> None:
        self._words.close()
        self._clock_words.close()


class Rounds:
    """The device's side of a round. The engine posts its inputs, and has the expert store ready around it.

    The graph fetches its inputs from host memory and writes its record there, so the host only launches it and waits.
    Nothing is rolled back: all state is addressed by position, so the next round writes over the rejected rows.
    """

    def __init__(
        self, model: Transformer, inputs: StepInputs, memory: Tensor, max_model_len: int, drafter: Drafter | None = None
    ) -> None:
        self._slots = model.kv.slots
        self.sampling = SamplingInputs(model.ops.geometry.vocab_size, self._slots, memory.device)
        self.record = Record(self._slots, 0 if drafter is None else drafter.block, memory.device)
        self._model = model
        self._drafter = drafter
        self._inputs = inputs
        self._memory = memory
        self._max_model_len = max_model_len
        self._graphs: dict[tuple[int, int], tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    @property
    def nbytes(self) -> int:
        """The device memory that the rounds hold, not counting their workspace."""
        return self.sampling.nbytes

    def shapes(self) -> Iterator[tuple[int, int]]:
        """The rows and sequences of every round that a server runs. To keep them few, the second divides the first."""
        for sequences in range(1, self._slots + 1):
            most = SEQUENCE_ROWS if sequences == 1 or self._drafter is not None else 1
            for each in range(1, min(most, self._max_model_len) + 1):
                yield sequences * each, sequences

    def run(self, rows: int, sequences: int = 1) -> Tensor:
        """Runs a round, from its graph if there is one, and returns the logits of its rows."""
        if (rows, sequences) not in self._graphs:
            with torch.inference_mode(self._memory.is_cpu):  # spares each call the bookkeeping for gradients
                return self.device_pass(rows, sequences)
        graph, logits = self._graphs[rows, sequences]
        graph.replay()
        return logits

    def capture(self, rows: int, sequences: int = 1) -> None:
        graph = torch.cuda.CUDAGraph()
        # Graphs run one at a time, so they share a pool for what a collective allocates. Each would take 22 MiB.
        pool = next((earlier.pool() for earlier, _ in self._graphs.values()), None)
        # NCCL's watchdog thread polls events meanwhile, which the default mode would take as an error.
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            self._graphs[rows, sequences] = graph, self.device_pass(rows, sequences)

    def device_pass(self, rows: int, sequences: int = 1) -> Tensor:
        model, drafter, ops, parameters = self._model, self._drafter, self._model.ops, self.sampling.parameters
        ops.workspace.begin_pass(self._memory)
        step, fetches = self._inputs.round_step(ops, rows, self._max_model_len)
        self._copy(fetches + self.sampling.fetches(rows), self.record.began)
        with as_round(), model.group.decoding():
            taps = None if drafter is None else drafter.taps(rows)
            logits = model.logits(model.forward(step, taps))
            chosen = ops.sample(logits, step.rows, parameters, self.sampling.constraints[:rows])
            acceptance = ops.accept_drafts(chosen, step.tokens, step.rows, sequences)
            drafts = None
            if drafter is not None and taps is not None:
                drafter.write_kv(taps, step.rows)
                drafts = drafter.draft(acceptance.anchors, parameters.draws)
        results = self.record.copies(model.kv.global_rows.lookups, acceptance.accepted, chosen, drafts)
        self._copy(results, self.record.ended)
        return logits

    def close(self) -> None:
        self._graphs.clear()  # NCCL cannot shut down while a graph holds its work
        self.sampling.close()
        self.record.close()

    def _copy(self, copies: list[Copy], clock: Tensor) -> None:
        self._model.ops.copy_parts([target for target, _ in copies], [source for _, source in copies], clock)


def run_chunk(model: Transformer, drafter: Drafter | None, step: Step) -> Generator[int, None, Tensor]:
    """As `Transformer.run_layers`, but gives the head's input. The drafter stores KV for the chunk's last window."""
    taps = None
    if drafter is not None:
        taps = drafter.taps(min(model.ops.geometry.window, step.tails[max(drafter.tap_layers)].window))
    hidden = model.head_input((yield from model.run_layers(step, taps)), step.outputs)
    if drafter is not None and taps is not None:
        drafter.write_kv(taps, step.rows)
    return hidden
