"""Chunks whose residual stream is sharded by token, against one rank. FP64 makes the two agree to rounding."""

from contextlib import closing
from functools import partial
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.conformance_rule import FP16, position_errors
from tests.engine.engines import CPU, decode_logits, prompt_logits, random_tokens, reference_engine, shim_engine
from v41.checkpoint.drafter.files import open_drafter
from v41.comm.group import LoopbackGroup
from v41.comm.spawn import run_ranks
from v41.memory.kv.pages import Resume
from v41.model.shards import Replicated, Sharded, shards_for
from v41.model.step import ImageRows, run_to_end
from v41.ops.operands import ExpertTile
from v41.settings.switches import Switches

SAME = 1e-12
TILE, FEWEST, HALVED = 48, 24, 32
WHOLE, SHORT = 103, 29  # no number of ranks divides these
LONG = 270  # the decoder skip leaves 255 tokens, then 128, and then too few to shard


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr("v41.model.shards.TILE_TOKENS", TILE)
    monkeypatch.setattr("v41.model.moe.HALVED_ROWS", HALVED)


class Late:
    """Makes a group's overlapped collectives run only when they are waited for, and checks their tensors until then."""

    def __init__(self, group):
        self.unfinished, self.kinds = 0, set()
        for name in ("start_gather", "start_reduce_scatter", "start_all_to_all"):
            setattr(group, name, partial(self._start, name, getattr(group, name)))

    def _start(self, name, start, *tensors):
        source, target = (each.view(-1).view(torch.uint8) for each in (tensors[0], tensors[-1]))
        sent = source.clone()
        target.fill_(0xFF)  # NaN
        self.unfinished += 1
        self.kinds.add(name)

        def wait():
            assert (target == 0xFF).all() and (len(tensors) == 1 or torch.equal(source, sent))
            source.copy_(sent)
            start(*tensors)()
            self.unfinished -= 1

        return wait


def made_up_images(geometry):
    """One that starts the chunk, one across several ranks and tiles, and one that ends it."""
    generator = torch.Generator().manual_seed(0)
    rows = tuple(
        ImageRows(start, torch.randn((count, geometry.hidden_size), generator=generator))
        for start, count in ((0, 2), (40, 37), (WHOLE - 5, 5))
    )

    def rows_for(images, positions, shared):
        yield False
        return rows

    biases = torch.randn((geometry.layers, geometry.experts), generator=generator)
    return SimpleNamespace(rows_for=rows_for, router_biases=biases)


def results_of(engine, late, checkpoint):
    def logits(hidden):
        return engine.logits(hidden).numpy()

    tokens, other = random_tokens(checkpoint, LONG + 1), random_tokens(checkpoint, SHORT + 1, seed=1)
    engine.images = made_up_images(checkpoint.geometry)
    yield "all of a prompt with images", logits(engine.prefill(tokens[:WHOLE], 0, WHOLE, 0, images=["made up"]))
    yield "the drafter's context", engine.drafter.kv.windows.rings[:, 0, :WHOLE].flatten(0, 1).double().numpy()

    paused = engine.start_prefill(tokens[:LONG], 0, LONG, LONG - 1)
    for _ in range(2):
        while next(paused):  # it waits for the disk
            pass
        assert late.unfinished == 0
    yield "a chunk that overtakes", logits(engine.prefill(other[:SHORT], 0, SHORT, SHORT - 2, slot=1))
    yield "a round meanwhile", engine.decode(other, SHORT, slot=1).numpy()
    yield "the paused chunk", logits(run_to_end(paused))
    yield "the round after it", decode_logits(engine, tokens, LONG)

    engine.resume(Resume(0, rows=18), slot=1)
    yield "a replay", logits(engine.prefill(other[:SHORT], 0, SHORT, SHORT - 1, slot=1))


def findings(checkpoint, drafter, down_rows, count, group):
    """The first `count` results, and the kinds of overlapped collective that they took."""
    late = Late(group)
    options = {"length": 512, "offload": 0.4, "slots": 2, "down_rows": down_rows, "shard_tokens": FEWEST}
    with closing(reference_engine(checkpoint, LONG, torch.float64, group, drafter=drafter, **options)) as engine:
        found = dict(islice(results_of(engine, late, checkpoint), count))
    assert late.unfinished == 0
    return found, late.kinds


@pytest.fixture(scope="module")
def model(tiny, tiny_drafters):
    return tiny, open_drafter(tiny_drafters["gguf"], tiny.geometry, tiny.vocabulary)


@pytest.fixture(scope="module")
def alone(model):
    found, kinds = findings(*model, True, None, LoopbackGroup(CPU))
    assert not kinds
    return found


@pytest.mark.parametrize(("ranks", "down_rows", "count"), [(4, True, 7), (2, False, 2)])
def test_sharded_chunks_give_the_results_of_one_rank(model, alone, ranks, down_rows, count):
    (first, kinds), *others = run_ranks(ranks, "cpu", partial(findings, *model, down_rows, count))
    assert kinds == {"start_gather", "start_reduce_scatter"} | ({"start_all_to_all"} if down_rows else set())
    errors = {name: position_errors(found, alone[name]).max() for name, found in first.items()}
    assert [name for name, error in errors.items() if error < SAME] == list(alone)[:count], errors
    assert all(np.array_equal(other[name], first[name]) for other, _ in others for name in first)


def test_the_kernels_leave_a_running_collectives_memory_alone(synth):
    """Their workspace is a stack of the planned size. The rank that stands in for four has the padding."""
    tokens = [token % 128 for token in random_tokens(synth, TILE + 7)]  # those that the first rank embeds

    def run(make_engine):
        Late(group := LoopbackGroup(CPU, 0, 4))
        engine = make_engine(synth, len(tokens), group=group, shard_tokens=FEWEST)
        return prompt_logits(engine, tokens, len(tokens), logits_from=len(tokens) - FEWEST)

    errors = position_errors(run(shim_engine), run(reference_engine))
    assert np.isfinite(errors).all() and np.median(errors) <= FP16.median


@pytest.mark.parametrize(("tokens", "layout"), [(2048, Replicated), (2049, Sharded)])
def test_by_default_only_a_chunk_of_several_tiles_is_sharded(tokens, layout):
    assert type(shards_for(None, LoopbackGroup(CPU, 0, 4), tokens, Switches().shard_tokens)) is layout


@pytest.mark.parametrize(
    ("starts", "halves"),
    [
        ([10, 12, 12, 17, 19], [(range(3, 6), range(10, 17)), (range(6, 8), range(17, 22))]),
        ([10, 10, 22, 22, 22], [(range(3, 8), range(10, 22))]),
    ],
)
def test_a_tile_is_halved_between_two_experts(starts, halves):
    assert ExpertTile(range(3, 8), range(10, 22), starts).halves() == tuple(ExpertTile(*half) for half in halves)
