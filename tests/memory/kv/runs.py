"""A run that exercises every place where KV can lie."""

import numpy as np

from tests.engine.engines import prompt_logits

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
