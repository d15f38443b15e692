"""The summaries that others have published of real routing, computed for synthetic routing."""

import numpy as np

LAYERS, EXPERTS, PICKS = 40, 384, 6
CAPACITIES = np.array([1000, 2000, 3000, 4000, 5000, 6000, 8000])


def published_experiment(source):
    """50 sequences of 215 tokens, half of one subject and half of another: [layers, tokens, picks]."""
    return np.concatenate([source.conversation(sequence // 25, 215) for sequence in range(50)], axis=1)


def counts(picks):
    return np.array([np.bincount(layer.ravel(), minlength=EXPERTS) for layer in picks])


def top_shares(picks, sizes):
    """[layers, sizes]: the share of picks that go to a layer's most used experts."""
    ranked = np.sort(counts(picks))[:, ::-1].cumsum(axis=1)
    return ranked[:, np.array(sizes) - 1] / ranked[:, -1:]


def entropy_bits(picks):
    shares = counts(picks) / picks[0].size
    return -(shares * np.log2(np.where(shares > 0, shares, 1))).sum(axis=1)


def distinct_in(tokens, picks):
    """By layer, the mean number of distinct experts that `tokens` consecutive tokens pick."""
    steps = np.sort(picks[:, : picks.shape[1] // tokens * tokens].reshape(len(picks), -1, tokens * PICKS))
    return 1 + (np.diff(steps) != 0).sum(axis=2).mean(axis=1)


def carry_over(picks):
    """By layer, the share of the second half's picks that go to the top quarter of the first half's experts."""
    first, second = map(counts, np.array_split(picks, 2, axis=1))
    return np.take_along_axis(second, np.argsort(-first)[:, : EXPERTS // 4], axis=1).sum(axis=1) / second.sum(axis=1)


def fixed_set_hits(picks):
    return np.sort(counts(picks), axis=None)[::-1].cumsum()[CAPACITIES - 1] / picks.size


def lru_hits(picks, tokens_a_step, capacities=CAPACITIES):
    """One LRU for all layers, from cold, asked once for each distinct expert of a step.

    It is the working-set approximation, close for caches this large: a use hits if the expert's last use lies within
    the window that holds `capacity` distinct experts on average.
    """
    gaps, uses = [], 0
    steps = picks.shape[1] // tokens_a_step
    for layer in picks[:, : steps * tokens_a_step].reshape(len(picks), steps, -1):
        ids = layer.ravel()
        order = np.argsort(ids, kind="stable")
        gap = np.diff(order // layer.shape[1])[np.diff(ids[order]) == 0]
        gaps.append(np.bincount(gap, minlength=steps))
        uses += ids.size - gaps[-1][0]
    hits = np.append(0, np.sum(gaps, axis=0)[1:].cumsum()) / uses
    window_contents = np.append(0, (1 - hits[:-1]).cumsum()) * uses / steps
    # Each step refreshes its experts layer by layer, so a hit at a gap of n steps needs room for n steps' experts.
    return np.interp(capacities, window_contents, hits)
