"""A run that exercises every place where KV can lie."""

from dataclasses import replace

import numpy as np

from tests.engine.engines import prompt_logits
from v41.checkpoint.synth import TINY

# All heads read the same rows, so more would only take longer.
FEW_HEADS = replace(TINY, window=16, heads=2, output_groups=1, output_rank=256, index_heads=4)
FP16_KV = {"packed_kv": False, "session_prefix": False}
SMALL_RING = {"kv_hot_positions": 256}


def long_run(engine, tokens, chunk, decoded=24):
    """Logits of a prefill, of rounds whose last drafts are wrong and rejected, and of a prefill that follows them."""
    start = len(tokens) - 2 * decoded
    logits = [prompt_logits(engine, tokens[:start], chunk, logits_from=start - 1)]
    for first in range(start, start + decoded, 3):
        logits.append(engine.decode([*tokens[: first + 3], 5, 6, 7], first).cpu().numpy().copy())
    hidden = engine.prefill(tokens, start + decoded, len(tokens), len(tokens) - 1)
    return np.concatenate([*logits, engine.logits(hidden).cpu().numpy()])
