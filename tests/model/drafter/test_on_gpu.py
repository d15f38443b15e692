"""The drafter on a GPU."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from tests.engine.test_on_gpu import GPU, gpu_engine
from tests.model.drafter.driver import (
    DRAFTED_PROMPTS,
    FP16_MEDIAN,
    Driver,
    assert_drafts_conform,
    golden_drafts,
    random_streams,
    record_golden_run,
    row_errors,
)
from tests.model.drafter.forms import FORMS
from v41.checkpoint.drafter.files import open_drafter
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.synth import release_shapes, write_checkpoint
from v41.comm.group import LoopbackGroup
from v41.ops.drafting import NO_DRAFT
from v41.ops.sampling import Anchors
from v41.ops.toolchain.driver import DriverLauncher

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def launcher():
    return DriverLauncher(GPU)


@pytest.fixture(scope="module")
def recordings(tiny, goldens):
    engine = gpu_engine(tiny, cuda_graphs=False)
    return cache(lambda prompt: record_golden_run(engine, goldens[prompt], layers=(4, 5, 6), chunk=301))


@pytest.fixture(params=FORMS)
def driver(request, tiny, tiny_drafters, launcher):
    return Driver(tiny, open_drafter(tiny_drafters[request.param], tiny.geometry), launcher, LoopbackGroup(GPU))


@pytest.mark.parametrize("prompt", DRAFTED_PROMPTS)
def test_the_fp16_rule_is_met(driver, goldens, recordings, prompt):
    assert_drafts_conform(goldens[prompt], golden_drafts(driver, recordings(prompt), goldens[prompt]), FP16_MEDIAN)


def test_a_graph_drafts_for_other_inputs_and_nothing_is_allocated(driver):
    driver.write_kv(random_streams(driver, 40), range(40))
    inputs, draws = driver.integers(9, 40, 0), driver.draws()
    arguments = Anchors(*inputs.split(1)), draws
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    driver.drafter.draft(*arguments)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = driver.drafter.draft(*arguments)

    inputs.copy_(driver.integers(77, 31, 0))
    draws.seed.fill_(5)
    draws.temperature.fill_(2.0)
    graph.replay()
    eager = driver.draft(77, 31, seed=5, temperature=2.0)
    assert torch.equal(captured.tokens.cpu(), eager.tokens)
    assert torch.equal(captured.confidence.cpu(), eager.confidence)


@pytest.fixture(scope="module")
def release_model(tmp_path_factory):
    """The release's matrices with 8 experts a layer: 3 GB."""
    path = write_checkpoint(tmp_path_factory.mktemp("release"), release_shapes(experts=8), drafter=True)
    checkpoint = open_checkpoint(path)
    return checkpoint, open_drafter(path.parent, checkpoint.geometry)


@pytest.mark.parametrize(("world_size", "down_rows"), [(1, True), (4, True), (4, False)])
def test_the_release_shapes_agree_with_the_reference_past_fp16s_range(release_model, launcher, world_size, down_rows):
    """One rank's share. The taps are too large for FP16 even at 2^-6 of their size, and so is the sum over experts."""
    checkpoint, files = release_model
    files = replace(files, geometry=replace(files.geometry, noise_token=3))  # one that the first rank embeds
    context = range(524_288 - 128, 524_288)

    def hidden(launcher):
        driver = Driver(checkpoint, files, launcher, LoopbackGroup(GPU, 0, world_size), down_rows=down_rows)
        driver.amplify_experts().write_kv(random_streams(driver, len(context), size=1e8), context)
        drafts = [driver.draft(anchor, context.stop) for anchor in range(100, 108)]
        assert all(NO_DRAFT not in each.tokens for each in drafts)
        return torch.stack([each.hidden for each in drafts])

    ours, reference = hidden(launcher), hidden(None)
    print(f"median error {np.median(row_errors(ours, reference)):.4f}; largest value {reference.abs().max():.3g}")
    assert reference.abs().max() > torch.finfo(torch.float16).max
    assert np.median(row_errors(ours, reference)) <= FP16_MEDIAN
