"""Through a real engine with offload, the drafter and packed KV, a request gets the bits that it gets alone."""

from contextlib import closing

import pytest
import torch

from tests.engine.engines import random_tokens, reference_engine, shim_engine
from tests.engine.sampling.replies import tokens_of
from tests.engine.speculation.test_engine import gpu_engine
from v41.checkpoint.drafter.files import open_drafter
from v41.engine.batching.step import Chunk
from v41.engine.runner import Request, Runner
from v41.engine.sampling.logprobs import LogprobOptions, Logprobs
from v41.engine.sampling.options import BrokenLogitsError, SamplingOptions
from v41.ops.rounds import ROUND_ROWS

ENGINES = {"reference": reference_engine, "shim": shim_engine, "gpu": gpu_engine}
# A small ring and a low bar for sweeps, so that short prompts stage experts as long ones do.
MEMORY = {"offload": 0.5, "packed_kv": True, "kv_hot_positions": 256, "stage_slots": 4, "routed_prefill_max": 8}


class Requests:
    """A runner with requests of random tokens. Each has other sampling options."""

    def __init__(self, engine, checkpoint, ahead=False):
        self._ahead = ahead
        self.runner, self._checkpoint = Runner(engine, engine.model.group, adaptive_verify=False), checkpoint
        self.results = {}

    def add(self, slot, length):
        options = SamplingOptions(temperature=length % 2, seed=length, frequency_penalty=length % 3 / 9)
        self.runner.add(slot, Request(random_tokens(self._checkpoint, length, length), options, LogprobOptions(top=2)))
        self.results[slot] = []
        return Chunk(slot, 0, length - 1, length - 1)

    def round(self, *slots, drafts):
        last = {slot: self.results[slot][-1].drafts[:drafts] if self.results[slot] else [] for slot in slots}
        for slot, result in self.runner.decode(last, {}, self._ahead).items():
            self.results[slot].append(result)

    def finish(self, chunk):
        while self.runner.prefill(chunk).paused:
            pass

    def bits(self, slot):
        results = self.results[slot]
        return tokens_of(results), Logprobs.join([result.logprobs for result in results]).values.tolist()


def defer_rounds(engine):
    """Runs each round as late as a GPU may: when the host waits for it. Its launch spoils the logits at once."""
    run, await_round, launched = engine.rounds.run, engine.experts.await_round, []
    logits = torch.empty((ROUND_ROWS, engine.model.ops.geometry.vocab_size))

    def launch(rows, sequences):
        assert not launched
        launched.append((rows, sequences))
        return logits.fill_(torch.nan)[:rows]

    def wait():
        if launched:
            rows, sequences = launched.pop()
            logits[:rows] = run(rows, sequences)
        await_round()

    engine.rounds.run, engine.experts.await_round = launch, wait


@pytest.fixture(scope="module")
def drafter(tiny, tiny_drafters):
    return open_drafter(tiny_drafters["gguf"], tiny.geometry, tiny.vocabulary)


@pytest.mark.parametrize(
    ("backend", "long", "short"),
    [("reference", 301, 22), ("shim", 11, 3), pytest.param("gpu", 1501, 140, marks=pytest.mark.gpu)],
)
def test_rounds_and_chunks_that_interleave_change_no_bit(tiny, drafter, monkeypatch, backend, long, short):
    monkeypatch.setattr("v41.engine.runner.SLICE_SECONDS", 0)  # so a chunk pauses after every layer
    with closing(ENGINES[backend](tiny, long, drafter=drafter, slots=4, **MEMORY)) as engine:
        if backend == "reference":
            defer_rounds(engine)
        together = Requests(engine, tiny, ahead=backend != "shim")  # whose rounds are slow
        prefill, lengths = together.runner.prefill, {2: 1, 0: long, 3: short}
        together.add(2, lengths[2])
        paused, overtaking, cancelled = together.add(0, long), together.add(3, short), together.add(1, 2)
        for _ in range(2):
            assert prefill(paused).paused
        together.round(2, drafts=0)
        assert prefill(paused).paused and prefill(overtaking).paused and prefill(overtaking).paused
        together.round(2, drafts=1)
        together.finish(overtaking)
        together.round(3, 2, drafts=0)
        assert prefill(paused).paused and prefill(cancelled).paused and prefill(cancelled).paused
        together.runner.remove(1)
        together.finish(paused)
        for number in range({"gpu": 60, "reference": 2, "shim": 1}[backend]):
            together.round(2, 0, 3, drafts=5 if number % 2 else 3)  # with 5, it is the round that ran ahead
        together.runner.remove(2)
        assert engine.counters()["expert_misses"] > 0

        for slot, length in lengths.items():
            alone = Requests(engine, tiny)
            if chunk := alone.add(0, length):
                alone.finish(chunk)
            for _ in together.bits(slot)[0]:
                alone.round(0, drafts=0)
            assert together.bits(slot) == alone.bits(0)


@pytest.mark.parametrize("backend", ["reference", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_nan_in_one_slot_stays_there(tiny, drafter, backend):
    prompts = [random_tokens(tiny, 1, seed) for seed in range(3)]
    with closing(ENGINES[backend](tiny, 8, drafter=drafter, slots=3, **MEMORY)) as engine:

        def two_rounds(poisoned):
            runner = Runner(engine, engine.model.group, adaptive_verify=False)
            for slot, prompt in enumerate(prompts):
                runner.add(slot, Request(prompt, SamplingOptions(seed=slot), LogprobOptions(top=2)))
            drafts = {slot: result.drafts for slot, result in runner.decode(dict.fromkeys(range(3), ()), {}).items()}
            if poisoned:
                engine.model.kv.windows.rings[:, 1] = torch.nan
            return runner.decode(drafts, {})

        sound, broken, again = two_rounds(False), two_rounds(True), two_rounds(False)
    assert isinstance(broken[1].failure, BrokenLogitsError)
    for slot, other in ((0, broken), (2, broken), (1, again)):
        assert (other[slot].tokens, other[slot].drafts) == (sound[slot].tokens, sound[slot].drafts)
        assert torch.equal(other[slot].logprobs.values, sound[slot].logprobs.values)
