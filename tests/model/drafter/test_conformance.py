"""Both forms against the drafter's rule."""

from functools import cache

import numpy as np
import pytest
import torch

from tests.engine.engines import prompt_logits, reference_engine, shim_engine
from tests.model.drafter.driver import (
    DRAFTED_PROMPTS,
    FP16_MEDIAN,
    FP32_MEDIAN,
    Driver,
    assert_drafts_conform,
    golden_drafts,
    record_golden_run,
    row_errors,
)
from tests.model.drafter.forms import FORMS
from tests.model.drafter.ranks import on_ranks
from tests.shim.launcher import ShimLauncher
from v41.checkpoint.drafter.files import open_drafter
from v41.ops.operands import Draws
from v41.ops.sampling import Anchors

TAP_LAYERS = (4, 5, 6)
SHIM_DRAFTS = 4


@pytest.fixture(scope="module")
def files(tiny, tiny_drafters):
    return {form: open_drafter(path, tiny.geometry) for form, path in tiny_drafters.items()}


@pytest.fixture(scope="module")
def recordings(tiny, goldens):
    engine = reference_engine(tiny)
    return cache(lambda prompt: record_golden_run(engine, goldens[prompt], TAP_LAYERS))


@pytest.fixture(scope="module")
def shim_recording(tiny, goldens):
    return record_golden_run(shim_engine(tiny, chunk=8), goldens["p7"], TAP_LAYERS, decoded=SHIM_DRAFTS - 1)


@pytest.mark.parametrize("prompt", DRAFTED_PROMPTS)
@pytest.mark.parametrize("form", FORMS)
def test_the_reference_meets_the_fp32_rule(tiny, files, goldens, recordings, form, prompt):
    drafts = golden_drafts(Driver(tiny, files[form]), recordings(prompt), goldens[prompt])
    assert_drafts_conform(goldens[prompt], drafts, FP32_MEDIAN)


def test_an_engine_fills_the_context_from_chunks_shorter_than_the_window(tiny, files, goldens):
    golden, engine = goldens["p333"], reference_engine(tiny, chunk=110, drafter=files["official"])
    tokens = golden["tokens"].tolist()
    engine.drafter.kv.windows.rings.fill_(torch.nan)
    prompt_logits(engine, tokens, 110, logits_from=len(tokens) - 1)
    inputs = torch.tensor([golden["greedy"][0], len(tokens), 0], dtype=torch.int32)
    drafts = engine.drafter.draft(Anchors(*inputs.split(1)), Draws(torch.zeros(1, dtype=torch.int64), torch.zeros(1)))
    assert np.median(row_errors(drafts.hidden, golden["draft_hidden"][0])) <= FP32_MEDIAN


@pytest.mark.parametrize(("world_size", "down_rows"), [(2, True), (4, True), (4, False)])
@pytest.mark.parametrize("form", FORMS)
def test_several_ranks_meet_the_fp32_rule(tiny, files, goldens, recordings, form, world_size, down_rows):
    golden, recording = goldens["p333"], recordings("p333")

    def work(group):
        return golden_drafts(Driver(tiny, files[form], group=group, down_rows=down_rows), recording, golden, count=8)

    ranks = on_ranks(world_size, work)
    for name in ("tokens", "confidence", "hidden"):
        assert all(np.array_equal(drafts[name], ranks[0][name]) for drafts in ranks)
    logits = np.concatenate([drafts["logits"] for drafts in ranks], axis=-1)
    assert_drafts_conform(golden, ranks[0] | {"logits": logits}, FP32_MEDIAN)


@pytest.mark.parametrize("form", FORMS)
def test_the_kernels_meet_the_fp16_rule_behind_a_target_on_the_kernels(tiny, files, goldens, shim_recording, form):
    drafts = golden_drafts(Driver(tiny, files[form], ShimLauncher()), shim_recording, goldens["p7"], SHIM_DRAFTS)
    assert_drafts_conform(goldens["p7"], drafts, FP16_MEDIAN)


@pytest.mark.parametrize("form", FORMS)
def test_the_kernels_meet_the_fp16_rule_with_a_full_window(tiny, files, goldens, recordings, form):
    drafts = golden_drafts(Driver(tiny, files[form], ShimLauncher()), recordings("p333"), goldens["p333"], SHIM_DRAFTS)
    assert_drafts_conform(goldens["p333"], drafts, FP16_MEDIAN)
