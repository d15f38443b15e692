"""What the conformance data does not reach: noise, NaN, overflow, depth, and eight ranks."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.model.drafter.driver import FP16_MEDIAN, Driver, random_streams, row_errors
from tests.model.drafter.ranks import on_ranks
from tests.shim.launcher import ShimLauncher
from v41.checkpoint.drafter.discovery import find_drafter
from v41.checkpoint.drafter.files import open_drafter
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.synth import TINY, write_checkpoint
from v41.ops.drafting import NO_CONFIDENCE, NO_DRAFT
from v41.ops.reference.noise import gumbel_noise

GEOMETRY = replace(TINY, vocab_size=515, output_groups=8, engram_heads=8, experts=4)
ANCHOR, POSITION = 300, 3


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    checkpoint = open_checkpoint(write_checkpoint(tmp_path_factory.mktemp("drafted"), GEOMETRY, drafter=True))
    return checkpoint, open_drafter(find_drafter(checkpoint.path), GEOMETRY)


@pytest.fixture(params=["reference", "shim"])
def driver(request, model):
    return with_context(Driver(*model, ShimLauncher() if request.param == "shim" else None))


def with_context(driver, positions=range(POSITION), size=1.0):
    driver.write_kv(random_streams(driver, len(positions), size), positions)
    return driver


def markov_rows(driver, name):
    matrix = getattr(driver.drafter.weights.markov, name)
    return matrix.data.view(torch.bfloat16).view(matrix.layout.rows, -1)


def test_a_draft_is_drawn_with_the_verifiers_noise(driver):
    seed, temperature = -12345, 3.0
    drafts = driver.draft(ANCHOR, POSITION, seed=seed, temperature=temperature)
    noise = torch.stack([gumbel_noise(seed, POSITION + 1 + i, torch.arange(GEOMETRY.vocab_size)) for i in range(5)])
    assert drafts.tokens.tolist() == (drafts.logits / temperature + noise).argmax(1).tolist()
    assert drafts.tokens.tolist() != drafts.logits.argmax(1).tolist()


@pytest.mark.parametrize("launcher", [lambda: None, ShimLauncher], ids=["reference", "shim"])
def test_drafts_end_at_the_first_nan(model, launcher):
    driver = with_context(Driver(*model, launcher()))
    sound = driver.draft(ANCHOR, POSITION)
    assert len({ANCHOR, *sound.tokens[:2].tolist()}) == 3
    markov_rows(driver, "embed")[sound.tokens[1], 7] = torch.nan
    drafts = driver.draft(ANCHOR, POSITION)
    assert drafts.tokens.tolist() == [*sound.tokens[:2].tolist(), NO_DRAFT, NO_DRAFT, NO_DRAFT]
    assert drafts.confidence.tolist() == [*sound.confidence[:2].tolist(), *[NO_CONFIDENCE] * 3]


def test_a_nan_in_the_context_gives_no_draft_until_it_is_overwritten(driver):
    sound = driver.draft(ANCHOR, POSITION)
    driver.forget()
    assert driver.draft(ANCHOR, POSITION).tokens.tolist() == [NO_DRAFT] * 5
    assert torch.equal(with_context(driver).draft(ANCHOR, POSITION).hidden, sound.hidden)


def test_a_nan_on_one_rank_ends_the_drafts_on_all(model):
    def work(group):
        driver = Driver(*model, group=group)
        if group.rank == 1:
            markov_rows(driver, "head")[-1] = torch.nan
        return with_context(driver).draft(ANCHOR, POSITION).tokens.tolist()

    assert on_ranks(2, work) == [[NO_DRAFT] * 5] * 2


@pytest.mark.parametrize("down_rows", [True, False])
def test_eight_ranks_with_unequal_shares_draft_what_one_does(model, down_rows):
    def work(group):
        driver = with_context(Driver(*model, group=group, down_rows=down_rows))
        return driver.draft(ANCHOR, POSITION, seed=5, temperature=1.0)

    (alone,) = on_ranks(1, work)
    for drafts in on_ranks(8, work):
        assert torch.equal(drafts.tokens, alone.tokens)
        assert row_errors(drafts.hidden, alone.hidden).max() < 0.01


def test_the_kernels_agree_past_fp16s_range_at_the_end_of_the_context(model):
    """The taps are too large for FP16 even at 2^-6 of their size, and so is the sum over experts."""
    context = range(GEOMETRY.context_length - GEOMETRY.window, GEOMETRY.context_length)
    reference, kernels = (
        with_context(Driver(*model, launcher).amplify_experts(), context, size=1e8).draft(ANCHOR, context.stop)
        for launcher in (None, ShimLauncher())
    )
    assert reference.hidden.abs().max() > torch.finfo(torch.float16).max
    assert np.median(row_errors(kernels.hidden, reference.hidden)) <= FP16_MEDIAN
    assert NO_DRAFT not in kernels.tokens


def test_taps_that_a_pass_did_not_fill_are_refused(model):
    driver = Driver(*model)
    with pytest.raises(ValueError, match=r"did not bring 3 tokens to layers \[3, 4, 5\]"):
        driver.write_kv(random_streams(driver, 2), range(3))
    with pytest.raises(ValueError, match="last 128 tokens, not 129"):
        driver.drafter.taps(129)
