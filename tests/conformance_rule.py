"""The tolerance rule of the conformance data."""

from dataclasses import dataclass

import numpy as np
from safetensors.numpy import load_file

PROMPTS = ("p1", "p7", "chat", "p130", "p333", "p1101")
OUTLIER = 0.08


@dataclass(frozen=True)
class Rule:
    median: float
    outlier_share: float


FP32 = Rule(median=0.004, outlier_share=0.10)
FP16 = Rule(median=0.035, outlier_share=0.30)


def load_goldens(tiny_dir):
    goldens = {prompt: {} for prompt in PROMPTS}
    for key, array in load_file(tiny_dir / "goldens.safetensors").items():
        prompt, name = key.split(".")
        goldens[prompt][name] = array
    return goldens


def position_errors(ours, golden):
    """Each position's relative error. Means are subtracted, so log-probabilities serve as well as logits."""
    ours, golden = np.asarray(ours, dtype=np.float64), np.asarray(golden, dtype=np.float64)
    assert ours.shape == golden.shape
    ours, golden = ours - ours.mean(1, keepdims=True), golden - golden.mean(1, keepdims=True)
    return np.linalg.norm(ours - golden, axis=1) / np.linalg.norm(golden, axis=1)


def assert_conforms(golden, prompt_logits, greedy_logits, rule):
    """`prompt_logits` ends at the prompt's last position, and covers at least the positions that `golden` has."""
    greedy = position_errors(greedy_logits, golden["greedy_logits"])
    prompt = position_errors(prompt_logits[-len(golden["logits"]) :], golden["logits"])
    for name, errors in {"greedy": greedy, "all": np.concatenate([prompt, greedy])}.items():
        median, outliers = np.median(errors), np.mean(errors > OUTLIER)
        print(f"{name} positions: median {median:.4f}, {outliers:.0%} above {OUTLIER}")
        assert np.isfinite(errors).all()
        assert median <= rule.median
        assert outliers <= rule.outlier_share
