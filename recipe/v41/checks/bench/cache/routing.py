"""Synthetic routing with the skew and the repetition of the real model's.

An expert's popularity is the product of three factors: one of its own, one for the subject (such as code) and one for
the conversation. A pick repeats that of an earlier token, or else is drawn by popularity. A token's picks come from
disjoint groups of experts, one from each, which keeps them distinct without a loop over tokens.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class RoutingFit:
    own_spread: float  # each spread is the deviation of a factor's logarithm
    subject_spread: float
    conversation_spread: float
    lag_exponent: float  # a repeat reaches back n tokens or more with the chance n ** -lag_exponent
    skew: tuple[float, ...]  # by layer: scales all three spreads
    repeat: tuple[float, ...]  # by layer: the chance that a pick is a repeat


FIT = RoutingFit(
    own_spread=0.88,
    subject_spread=1.53,
    conversation_spread=0.5,
    lag_exponent=1.07,
    skew=(
        0.64, 0.70, 0.84, 1.07, 0.93, 0.97, 1.19, 1.32, 0.96, 1.13,
        1.05, 0.99, 0.81, 0.77, 1.00, 0.95, 1.00, 0.93, 0.97, 0.73,
        0.94, 1.00, 1.10, 0.85, 1.09, 1.20, 1.01, 1.16, 1.34, 1.13,
        1.11, 1.01, 1.17, 1.09, 1.13, 0.95, 0.91, 0.96, 1.00, 0.90,
    ),
    repeat=(
        0.23, 0.36, 0.40, 0.40, 0.49, 0.48, 0.50, 0.46, 0.44, 0.46,
        0.46, 0.44, 0.42, 0.39, 0.47, 0.38, 0.49, 0.43, 0.47, 0.26,
        0.50, 0.50, 0.55, 0.39, 0.51, 0.55, 0.53, 0.50, 0.55, 0.48,
        0.49, 0.39, 0.47, 0.42, 0.48, 0.38, 0.32, 0.37, 0.38, 0.29,
    ),
)  # fmt: skip
"""Fitted to the summaries of DeepSeek-V4.1-Flash's routing in 0xBakeer/deepseek-v41-flash-spark, and to those of the
profile in Niko1221/Strata. `docs/performance.md` shows how closely."""


class RoutingSource:
    """Draws conversations' routing from `seed`. Subjects are numbered, and keep their popularities."""

    def __init__(self, layers: int, experts: int, experts_per_token: int, seed: int, fit: RoutingFit = FIT) -> None:
        self._shape, self._experts_per_token, self._seed, self._fit = (layers, experts), experts_per_token, seed, fit
        self._random = np.random.default_rng(seed)
        self._own = fit.own_spread * self._random.standard_normal(self._shape)
        nearest_fitted_layer = np.arange(layers) * len(fit.skew) // layers
        self._skew = np.array(fit.skew)[nearest_fitted_layer, None]
        self._repeat = np.array(fit.repeat)[nearest_fitted_layer]

    def conversation(self, subject: int, tokens: int) -> np.ndarray:
        """The picks of a new conversation: uint16 [layers, tokens, experts a token]."""
        # A subject all but ignores some experts, so its factor has a long lower tail.
        liking = np.random.default_rng([self._seed, subject, 1]).standard_exponential(self._shape)
        logits = self._own + self._fit.subject_spread * np.log(liking)
        logits += self._fit.conversation_spread * self._random.standard_normal(self._shape)
        draws = self._draws(np.exp(self._skew * logits), tokens)
        return np.ascontiguousarray(draws.ravel()[self._origins(tokens)].transpose(0, 2, 1))

    def _draws(self, popularity: np.ndarray, tokens: int) -> np.ndarray:
        """Draws picks by popularity, [layers, groups, tokens]. Expert e is in group e mod groups."""
        layers, groups = len(popularity), self._experts_per_token
        chances = self._random.random((layers, groups, tokens))
        draws = np.empty(chances.shape, dtype=np.uint16)
        for layer, group in np.ndindex(layers, groups):
            bounds = popularity[layer, group::groups].cumsum()
            draws[layer, group] = group + groups * bounds[:-1].searchsorted(bounds[-1] * chances[layer, group])
        return draws

    def _origins(self, tokens: int) -> np.ndarray:
        """For each pick, the flat index of the draw that it repeats, through any chain of repeats, or else its own."""
        shape = self._shape[0], self._experts_per_token, tokens
        lags = np.floor((1 - self._random.random(shape)) ** (-1 / self._fit.lag_exponent))
        repeats = (self._random.random(shape) < self._repeat[:, None, None]) & (lags <= np.arange(tokens))
        origins = np.arange(lags.size) - np.where(repeats, lags, 0).astype(np.int64).ravel()
        while not np.array_equal(further := origins[origins], origins):
            origins = further
        return origins.reshape(shape)
