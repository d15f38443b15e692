"""The real runner, rounds and sampling ops around a model whose logits are a table of the last token."""

from dataclasses import replace
from types import SimpleNamespace

import torch

from tests.engine.sampling.replies import runner_with
from v41.checkpoint.synth import TINY
from v41.comm.group import LoopbackGroup
from v41.engine.passes import Rounds
from v41.ops.operands import Rows
from v41.ops.reference.backend import ReferenceOps
from v41.ops.reference.noise import gumbel_noise
from v41.ops.sampling import MOST_DRAFTS

CPU = torch.device("cpu")
CONTEXT = 1 << 16


class TableDrafter:
    """Draws from a table of its own, with the target's noise unless `own_seed` is given."""

    block = MOST_DRAFTS

    def __init__(self, table, own_seed=None):
        self.table = table
        self.own_seed = own_seed

    def taps(self, count):
        return ()

    def write_kv(self, taps, rows):
        pass

    def draft(self, anchors, draws):
        each = zip(anchors.tokens.tolist(), anchors.positions.tolist(), anchors.slots.tolist(), strict=True)
        tokens = [token for anchor, position, slot in each for token in self._block(anchor, position, draws[slot])]
        return SimpleNamespace(tokens=torch.tensor(tokens, dtype=torch.int32), confidence=torch.zeros(len(tokens)))

    def _block(self, token, position, draws):
        temperature, seed = float(draws.temperature), int(draws.seed) if self.own_seed is None else self.own_seed
        for step in range(MOST_DRAFTS):
            scores = self.table[token]
            if temperature > 0:
                scores = scores / temperature + gumbel_noise(seed, position + 1 + step, torch.arange(len(scores)))
            yield (token := int(scores.argmax()))


class TableEngine:
    logit_rows = 2
    expert_misses = 0

    def __init__(self, table, drafter=None, group=None, backend=ReferenceOps, context=CONTEXT, slots=1):
        self.table, self.drafter = table, drafter
        self.plan = SimpleNamespace(max_model_len=context, sequences=slots)
        self.group = group or LoopbackGroup(CPU)
        self.exchange = self.group.exchange
        self.calls = []
        self.expected = []
        ops = backend(replace(TINY, vocab_size=len(table)), CPU)
        kv = SimpleNamespace(slots=slots, global_rows=SimpleNamespace(lookups=torch.zeros(2, dtype=torch.int64)))
        self.model = SimpleNamespace(
            ops=ops,
            kv=kv,
            group=self.group,
            forward=lambda step, taps: step.tokens,
            logits=lambda tokens: table[tokens],
        )
        inputs = SimpleNamespace(round_step=lambda *_: (self._step, []))
        self.rounds = Rounds(self.model, inputs, torch.empty(0), context, drafter)

    def start_prefill(self, tokens, start, stop, logits_from, slot, images):
        self.calls.append(("prefill", start, stop, logits_from, len(tokens)))
        yield False
        return torch.tensor(tokens[max(start, logits_from) : stop], dtype=torch.int64)

    def logits(self, hidden):
        assert 1 <= len(hidden) <= self.logit_rows
        self.calls.append(("logits", len(hidden)))
        return self.table[hidden]

    def start_round(self, batch, ahead):
        self.calls.append(_round_of(batch))
        rows = [(part.tokens[position], position, part.slot) for part in batch for position in part.positions]
        tokens, positions, slots = torch.tensor(rows, dtype=torch.int32).T
        self._step = SimpleNamespace(tokens=tokens, rows=Rows(positions, slots, CONTEXT))
        return self.rounds.run(len(rows), len(batch))

    def finish_round(self, ahead):
        pass

    def discard_round(self):
        self.calls.append(("discard",))

    def expect_round(self, batch):
        self.expected.append(_round_of(batch))

    def synchronize(self):
        pass

    def release(self, slot):
        pass

    def runner(self, request):
        return runner_with(self, request)


def _round_of(batch):
    return ("decode", *(token for part in batch for token in part.tokens[part.start :]))
