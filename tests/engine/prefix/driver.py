"""Takes requests through a cache as the scheduler does, on any model."""

from dataclasses import dataclass

from v41.engine.prefix.cache import Prompt
from v41.engine.prefix.identity import Maker

MAKER = Maker(
    name="a model",
    model="0" * 32,
    drafter=None,
    kv_layout="packed",
    device="cpu",
    tp=1,
    offloads=True,
    turned_off=(),
    results_version=1,
)


@dataclass(frozen=True)
class Served:
    cached: int
    reason: str
    tokens: list[int]  # the prompt and the reply


def serve(cache, model, prompt, reply_tokens=1, *, salt=None, steps=None, following=None, reuse=True, sound=True):
    """Takes one request through the cache, cancelled after `steps` steps. Tokens past `reply_tokens` are dropped.

    `model` has `chunk`, `engine`, `begin(prompt)`, `drafts` for the next round, and `step(start, stop)` for its tokens.
    """
    following = following and Prompt.of(following, salt)
    lookup = cache.begin(Prompt.of(prompt, salt), reuse=reuse)
    model.begin(prompt)
    tokens, start, taken = list(prompt), lookup.cached_tokens, 0
    while len(tokens) < len(prompt) + reply_tokens and taken != steps:
        stop = min(start + model.chunk, len(prompt)) if start < len(prompt) else len(tokens) + len(model.drafts)
        model.engine.apply(cache.before_step(stop, following))
        new = model.step(start, stop)
        cache.after_step()
        tokens = (tokens + new)[: len(prompt) + reply_tokens]
        start, taken = len(tokens) - 1 if new else stop, taken + 1
    model.engine.apply(cache.end(tokens, following, sound=sound))
    cache.after_step()
    return Served(lookup.cached_tokens, lookup.reason, tokens)
