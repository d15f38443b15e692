"""The whole model on the kernels, run on the CPU."""

import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.conformance_rule import FP16, assert_conforms, position_errors
from tests.engine.engines import (
    CPU,
    decode_logits,
    golden_run,
    prompt_logits,
    random_tokens,
    reference_engine,
    shim_engine,
)
from v41.checkpoint.discovery import shard_names
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.synth import TINY, write_checkpoint
from v41.comm.group import LoopbackGroup


def test_the_goldens_are_met(tiny, goldens):
    golden = goldens["chat"]
    assert_conforms(golden, *golden_run(shim_engine(tiny, chunk=71), golden, chunk=71, rows=6), FP16)


def test_one_rank_of_four_agrees_with_the_reference(synth):
    """Its slices start inside blocks, and the chunk is wider than a window ring."""
    group, tokens = LoopbackGroup(CPU, 1, 4), random_tokens(synth, 146)
    tokens = [token % 128 + 128 for token in tokens]  # the rank embeds only its own quarter of the vocabulary

    def run(engine):
        return np.concatenate(
            [prompt_logits(engine, tokens[:140], 135, 130), decode_logits(engine, tokens, 140, rows=3)]
        )

    errors = position_errors(run(shim_engine(synth, 135, group)), run(reference_engine(synth, group=group)))
    assert np.median(errors) <= FP16.median


def test_a_build_with_unsloths_types_agrees_with_the_reference(tmp_path):
    """Its dense matrices are Q6_K or Q8_0 and its router is F32, and the Engram table is named as its last shard."""
    q6_k = "token_embd output attn_q_a attn_q_b attn_output_a attn_output_b ffn_gate_shexp ffn_up_shexp engram_kv"
    types = dict.fromkeys(q6_k.split(), Type.Q6_K) | {"ffn_down_shexp": Type.Q8_0, "ffn_gate_inp": Type.F32}
    first = write_checkpoint(tmp_path, TINY, types=types)
    open_checkpoint(first).engram_table.path.rename(shard_names(first)[-1])
    checkpoint = open_checkpoint(tmp_path)
    tokens = random_tokens(checkpoint, 12)

    def run(engine):
        return np.concatenate([prompt_logits(engine, tokens[:9], 9), decode_logits(engine, tokens, 9, rows=3)])

    errors = position_errors(run(shim_engine(checkpoint, 9)), run(reference_engine(checkpoint)))
    assert np.median(errors) <= FP16.median


def test_a_decoded_row_does_not_depend_on_the_rows_beside_it(synth):
    engine, tokens = shim_engine(synth, 8), random_tokens(synth, 9)
    prompt_logits(engine, tokens[:3], 8)
    together = decode_logits(engine, tokens, 3, rows=6)
    assert np.isfinite(together).all()
    assert np.array_equal(decode_logits(engine, tokens[:6], 3, rows=1), together[:3])
