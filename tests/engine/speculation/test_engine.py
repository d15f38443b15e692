"""The conformance model gives the same reply with its drafter as without, with offload and packed KV."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.conformance_rule import load_goldens
from tests.engine.engines import MAX_LENGTH, plan_for, poison_kv, reference_engine, shim_engine
from tests.engine.sampling.replies import from_rank_0, reply_steps, runner_with, tokens_of
from v41.checkpoint.drafter.files import open_drafter
from v41.comm.group import LoopbackGroup
from v41.comm.spawn import run_ranks
from v41.engine.engine import Engine
from v41.engine.runner import Request
from v41.engine.sampling.logprobs import LogprobOptions, Logprobs
from v41.engine.sampling.options import BrokenLogitsError, SamplingOptions
from v41.settings.switches import Switches

CHUNK = 301
GREEDY = SamplingOptions(temperature=0)
SEEDED = SamplingOptions(temperature=0.7, top_p=0.95, frequency_penalty=0.1, seed=3)
MEMORY = {"offload": 0.5, "packed_kv": True, "kv_hot_positions": 256}
GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.fixture(scope="module")
def prompts(tiny_dir):
    return {name: golden["tokens"].tolist() for name, golden in load_goldens(tiny_dir).items()}


@pytest.fixture(scope="module")
def drafter(tiny, tiny_drafters):
    return open_drafter(tiny_drafters["gguf"], tiny.geometry, tiny.vocabulary)


def gpu_engine(checkpoint, chunk, offload, drafter, slots=1, **switches):
    group, switches = LoopbackGroup(torch.device("cuda", 0)), Switches(**switches)
    plan = plan_for(checkpoint, group, True, chunk, MAX_LENGTH, offload, switches, drafter, slots)
    engine = Engine.load(checkpoint, group, plan, switches, drafter=drafter)
    engine.warm_up()
    return poison_kv(engine)


def engine_for(backend, tiny, drafter=None, adaptive_verify=False, **arguments):
    make = {"reference": reference_engine, "shim": shim_engine, "gpu": gpu_engine}[backend]
    engine = make(tiny, CHUNK, drafter=drafter, **MEMORY, **arguments)
    engine.adaptive_verify = adaptive_verify
    return engine


def reply(engine, prompt, options=GREEDY, count=32, **schedule):
    runner = runner_with(engine, Request(prompt, options, LogprobOptions(top=2)), engine.adaptive_verify)
    return reply_steps(runner, count, CHUNK, **schedule)


def assert_same_bits(steps, plain):
    tokens = tokens_of(plain)
    assert tokens_of(steps)[: len(tokens)] == tokens
    ours, theirs = (Logprobs.join([step.logprobs for step in each]) for each in (steps, plain))
    assert torch.equal(ours.values[: len(tokens)], theirs.values)


def accepted_lengths(steps):
    return {len(step.tokens) - 1 for step in steps[1:]}


@pytest.mark.soak  # tests/plugin/server/test_speculation.py shows the same through a server
def test_greedy_output_is_the_same_with_every_accepted_length(tiny, drafter, prompts):
    plain, drafting, lengths = engine_for("reference", tiny), engine_for("reference", tiny, drafter), set()
    for name in ("p1", "p7", "p333"):
        steps = reply(drafting, prompts[name], count=18)
        assert_same_bits(steps, reply(plain, prompts[name], count=18))
        lengths |= accepted_lengths(steps)
    assert lengths == set(range(6))
    assert drafting.counters()["expert_misses"] > 0


def test_seeded_output_is_the_same_however_many_drafts_are_verified(tiny, drafter, prompts):
    mild = replace(SEEDED, temperature=0.1, seed=2)  # four tokens along the continuation that the drafter knows
    engines = [engine_for("reference", tiny, *drafting) for drafting in ((), (drafter,), (drafter, True))]
    plain, steps, adaptive = (reply(engine, prompts["p7"], mild, 12) for engine in engines)
    assert_same_bits(steps, plain)
    assert_same_bits(adaptive, plain)
    assert max(accepted_lengths(steps)) > 0
    assert tokens_of(plain) != tokens_of(reply(engines[0], prompts["p7"], count=12))
    assert engines[1].counters()["expert_misses"] > 0


@pytest.mark.parametrize("backend", ["reference", GPU])
def test_where_the_noise_alone_decides_every_draft_is_right(tiny, drafter, prompts, backend):
    steps = reply(engine_for(backend, tiny, drafter), prompts["p1"], SamplingOptions(temperature=1e4, seed=-9), 13)
    assert [len(step.tokens) for step in steps] == [1, 6, 6]


@pytest.mark.gpu
@pytest.mark.parametrize("options", [GREEDY, SEEDED], ids=["greedy", "seeded"])
@pytest.mark.parametrize("adaptive", [False, True])
def test_output_is_the_same_in_graphs(tiny, drafter, prompts, options, adaptive):
    plain, drafting, lengths = engine_for("gpu", tiny), engine_for("gpu", tiny, drafter, adaptive), set()
    launched = drafting.model.ops.launcher.launched
    samplings = launched["name_winners"]
    for prompt in prompts.values():
        steps = reply(drafting, prompt, options, 200)
        assert_same_bits(steps, reply(plain, prompt, options, 200))
        lengths |= accepted_lengths(steps)
    assert {0, 1} <= lengths
    assert launched["name_winners"] == samplings


@pytest.mark.parametrize(
    ("backend", "options", "lengths"),
    [
        ("shim", GREEDY, [0, 5, 2]),
        ("shim", SEEDED, [3, 1, 4]),
        *(pytest.param("gpu", options, [*range(6)] * 15, marks=pytest.mark.gpu) for options in (GREEDY, SEEDED)),
    ],
    ids=["shim-greedy", "shim-seeded", "gpu-greedy", "gpu-seeded"],
)
def test_the_kernels_give_the_same_output_at_every_accepted_length(tiny, drafter, prompts, backend, options, lengths):
    """In FP16 a reply leaves the continuation that the drafter knows, so the drafts that are verified are planted."""
    count = 1 + sum(lengths) + len(lengths)
    plain = reply(engine_for(backend, tiny), prompts["p1"], options, count)
    remaining, wanted = tokens_of(plain), iter([*lengths, 0])

    def planted(result):
        assert len(result.drafts) == 5
        del remaining[: len(result.tokens)]
        right = next(wanted)
        return [*remaining[:right], *(token ^ 1 for token in remaining[right : right + 1])][:5]

    steps = reply(engine_for(backend, tiny, drafter), prompts["p1"], options, count, schedule=planted)
    assert_same_bits(steps, plain)
    assert [len(step.tokens) - 1 for step in steps[1:]] == lengths


def test_greedy_output_is_the_same_on_four_ranks(tiny, drafter, prompts):
    def work(group):
        engine = engine_for("reference", tiny, drafter, group=group)
        steps = reply(engine, prompts["p7"], count=8, schedule=partial(from_rank_0, group))
        plain = reply(engine_for("reference", tiny, group=group), prompts["p7"], count=8)
        if group.rank == 0:
            assert_same_bits(steps, plain)
        return accepted_lengths(steps)

    assert all(max(lengths) > 1 for lengths in run_ranks(4, "cpu", work))


@pytest.mark.parametrize("backend", ["reference", GPU])
def test_a_drafter_that_gives_nan_offers_nothing_and_recovers(tiny, drafter, prompts, backend):
    engine = engine_for(backend, tiny, drafter)
    healthy, rings = reply(engine, prompts["p7"], count=5), engine.drafter.kv.windows.rings

    def poison(result):
        rings.fill_(torch.nan)
        return result.drafts

    steps = reply(engine, prompts["p7"], count=len(tokens_of(healthy)) + 1, schedule=poison)
    assert_same_bits(steps, healthy)
    assert steps[0].drafts and not any(step.drafts for step in steps[1:])
    assert reply(engine, prompts["p7"], count=1)[0].drafts == healthy[0].drafts


@pytest.mark.parametrize("backend", ["reference", "shim"])
def test_nan_in_the_rows_of_rejected_drafts_reaches_no_other(tiny, prompts, backend, monkeypatch):
    engine, prompt = engine_for(backend, tiny), prompts["p1"]
    plain = reply(engine, prompt, count=6)
    expected, embed = tokens_of(plain), engine.model.ops.embed
    broken = next(token for token in range(3, 512) if token not in prompt + expected)

    def faulty_embed(table, tokens, first_token):
        return embed(table, tokens, first_token).masked_fill_(tokens[:, None] == broken, torch.nan)

    monkeypatch.setattr(engine.model.ops, "embed", faulty_embed)
    drafts = iter([[expected[1], broken, 3, 3], [broken, 3], [expected[4], broken], []])
    steps = reply(engine, prompt, count=6, schedule=lambda _: next(drafts))
    assert_same_bits(steps, plain)
    assert [len(step.tokens) for step in steps] == [1, 2, 1, 2]
    assert isinstance(reply(engine, [broken], count=1)[0].failure, BrokenLogitsError)
