"""The real runner, rounds and sampling ops around a model whose logits are a table of the last token."""

from dataclasses import replace
from types import SimpleNamespace

import torch

from v41.checkpoint.synth import TINY
from v41.comm.group import LoopbackGroup
from v41.engine.passes import Rounds
from v41.engine.runner import Runner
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

    def draft(self, anchor, position, slots, draws):
        tokens, temperature = [int(anchor)], float(draws.temperature)
        seed = int(draws.seed) if self.own_seed is None else self.own_seed
        for step in range(MOST_DRAFTS):
            scores = self.table[tokens[-1]]
            if temperature > 0:
                scores = scores / temperature + gumbel_noise(seed, int(position) + 1 + step, torch.arange(len(scores)))
            tokens.append(int(scores.argmax()))
        return SimpleNamespace(tokens=torch.tensor(tokens[1:], dtype=torch.int32), confidence=torch.zeros(MOST_DRAFTS))


class TableEngine:
    logit_rows = 2
    expert_misses = 0

    def __init__(self, table, drafter=None, group=None, backend=ReferenceOps, context=CONTEXT):
        self.table = table
        self.group = group or LoopbackGroup(CPU)
        self.exchange = self.group.exchange
        self.calls = []
        self.expected = []
        ops = backend(replace(TINY, vocab_size=len(table)), CPU)
        kv = SimpleNamespace(global_rows=SimpleNamespace(lookups=torch.zeros(2, dtype=torch.int64)))
        model = SimpleNamespace(
            ops=ops,
            kv=kv,
            group=self.group,
            forward=lambda step, taps: step.tokens,
            logits=lambda tokens: table[tokens],
        )
        inputs = SimpleNamespace(round_step=lambda *_: self._step, fetches=lambda count: [])
        self.rounds = Rounds(model, inputs, torch.empty(0), context, drafter, adaptive_verify=False)

    def prefill(self, tokens, start, stop, logits_from):
        self.calls.append(("prefill", start, stop, logits_from, len(tokens)))
        return torch.tensor(tokens[max(start, logits_from) : stop], dtype=torch.int64)

    def logits(self, hidden):
        assert 1 <= len(hidden) <= self.logit_rows
        self.calls.append(("logits", len(hidden)))
        return self.table[hidden]

    def decode(self, tokens, start):
        self.calls.append(("decode", *tokens[start:]))
        positions = torch.arange(start, len(tokens), dtype=torch.int32)
        rows = Rows(positions, torch.zeros_like(positions), CONTEXT)
        self._step = SimpleNamespace(tokens=torch.tensor(tokens[start:], dtype=torch.int32), rows=rows)
        return self.rounds.run(len(positions))

    def expect_round(self, tokens, start):
        self.expected.append(("decode", *tokens[start:]))

    def runner(self, request):
        return Runner(request, self, self.group, len(self.table))
