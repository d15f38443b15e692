"""The forward pass on the reference backend. FP64 makes two ways of computing one function agree to rounding."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.conformance_rule import FP32, assert_conforms, position_errors
from tests.engine.engines import (
    CPU,
    decode_logits,
    golden_run,
    poison_kv,
    prompt_logits,
    random_tokens,
    reference_engine,
)
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.synth import RELEASE, TINY, write_checkpoint
from v41.comm.group import LoopbackGroup
from v41.model.rope import compressed_frequencies, window_frequencies
from v41.model.step import Tail, skipping_pass

SAME = 1e-12
PROMPT = 451  # longer than the synthetic decoder's reach of 381, so every decoder layer skips something


@pytest.fixture(scope="module")
def tokens(synth):
    return random_tokens(synth, PROMPT + 12)


@pytest.fixture(scope="module")
def one_shot(synth, tokens):
    """The logits of every position, from a single pass that skips nothing."""
    return prompt_logits(reference_engine(synth, accum_dtype=torch.float64, decoder_skip=False), tokens, len(tokens))


def exact_engine(checkpoint):
    return poison_kv(reference_engine(checkpoint, accum_dtype=torch.float64))


@pytest.mark.parametrize("name", ["p1", "p333"])
def test_the_goldens_are_met_six_rows_at_a_time(tiny, goldens, name):
    assert_conforms(goldens[name], *golden_run(reference_engine(tiny), goldens[name], chunk=200, rows=6), FP32)


def test_the_release_frequencies(tiny_dir):
    primitives = load_file(tiny_dir / "primitives.safetensors")
    torch.testing.assert_close(window_frequencies(RELEASE), primitives["rope_freq_window"], rtol=1e-6, atol=0)
    torch.testing.assert_close(compressed_frequencies(RELEASE), primitives["rope_freq_yarn"], rtol=1e-6, atol=0)


@pytest.mark.parametrize(("chunk", "outputs"), [(PROMPT, 1), (33, 1), (129, 2), (130, 40)])
def test_the_skip_equals_a_full_prefill_and_decoding_goes_on_exactly(synth, tokens, one_shot, chunk, outputs):
    engine = exact_engine(synth)
    prefilled = prompt_logits(engine, tokens[:PROMPT], chunk, logits_from=PROMPT - outputs)
    assert engine.counters()["token_layers"] == 3 * PROMPT + 255 + 128 + 1 + 3 * (outputs - 1)
    ours = np.concatenate([prefilled, decode_logits(engine, tokens, PROMPT, rows=5)])
    assert position_errors(ours, one_shot[PROMPT - outputs :]).max() < SAME


def test_a_tail_one_token_too_short_is_not_exact(synth, tokens, one_shot, monkeypatch):
    def short_of_one(*arguments):
        tails = list(skipping_pass(*arguments))
        tails[-1] = Tail(tails[-1].window - 1, tails[-1].full)
        return tuple(tails)

    monkeypatch.setattr("v41.engine.engine.skipping_pass", short_of_one)
    ours = prompt_logits(exact_engine(synth), tokens[:PROMPT], PROMPT, logits_from=PROMPT - 1)
    assert not position_errors(ours, one_shot[PROMPT - 1 : PROMPT]).max() < SAME


def test_without_the_skip_every_layer_sees_every_token(synth, tokens):
    engine = reference_engine(synth, decoder_skip=False)
    assert len(prompt_logits(engine, tokens[:140], 100, logits_from=139)) == 1
    assert engine.counters()["token_layers"] == 140 * synth.geometry.layers


def test_the_release_decoder_costs_a_fixed_number_of_token_layers():
    length = 100_000
    chunks = [range(start, min(start + 999, length)) for start in range(0, length, 999)]
    passes = [skipping_pass(RELEASE, chunk, length - 1) for chunk in chunks]
    full = [sum(tails[layer].full for tails in passes) for layer in range(RELEASE.layers)]
    window = [sum(tails[layer].window for tails in passes) for layer in range(RELEASE.layers)]
    listed = [20, 21, 24, 28, 32, 36, 37, 38, 39]
    assert [full[layer] for layer in listed] == [2414, 2287, 1906, 1398, 890, 382, 255, 128, 1]
    assert [window[layer] for layer in listed] == [2541, 2414, 2033, 1525, 1017, 509, 382, 255, 128]
    assert full[:20] == window[:20] == [length] * 20
    assert sum(full[20:]) == 24_150


def test_chunks_of_one_token(synth, tokens, one_shot):
    assert position_errors(prompt_logits(exact_engine(synth), tokens[:9], 1), one_shot[:9]).max() < SAME


def test_index_scores_in_tiles(synth):
    long = random_tokens(synth, 800)  # 800 x 400 scores are more than 1 MiB
    tiled, whole = (reference_engine(synth, accum_dtype=torch.float64, index_tile_mb=size) for size in (1, 32))
    assert position_errors(prompt_logits(tiled, long, 800, 790), prompt_logits(whole, long, 800, 790)).max() < SAME


@pytest.mark.parametrize("kept", [1, 2, 5])
def test_decoding_can_go_back_into_its_last_step(synth, tokens, one_shot, kept):
    engine, start = exact_engine(synth), 140
    prompt_logits(engine, tokens[:start], start, logits_from=start - 1)
    engine.decode(tokens[: start + kept] + random_tokens(synth, 6 - kept, seed=1), start)
    resumed = decode_logits(engine, tokens[: start + kept + 4], start + kept, rows=2)
    assert position_errors(resumed, one_shot[start + kept : start + kept + 4]).max() < SAME


@pytest.mark.parametrize(("start", "stop"), [(0, 0), (0, 11), (15, 21)])
def test_a_pass_outside_the_chunk_or_the_context_is_refused(synth, tokens, start, stop):
    with pytest.raises(ValueError, match="not 1 to 10 tokens within a context of 20"):
        reference_engine(synth, chunk=10, length=20).prefill(tokens, start, stop, 0)


def test_a_vocabulary_that_does_not_divide_over_the_ranks(tmp_path):
    checkpoint = open_checkpoint(write_checkpoint(tmp_path, replace(TINY, vocab_size=513)))
    whole, second_half = reference_engine(checkpoint), reference_engine(checkpoint, group=LoopbackGroup(CPU, 1, 2))
    hidden = torch.randn(2, TINY.hidden_size)
    assert second_half.logits(hidden).shape == (2, 513)
    torch.testing.assert_close(second_half.logits(hidden)[:, 257:], whole.logits(hidden)[:, 257:])
