"""A random vision tower."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from v41.checkpoint.geometry import Geometry
from v41.checkpoint.projector import ROUTER_BIASES, VisionGeometry, projector_shapes

_NOISE_VALUES = 1_000_003  # a prime, so that no two rows of a matrix are alike
_VECTOR_DEVIATION = 0.1


def random_tower(geometry: VisionGeometry, model: Geometry) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """As `Projector.values`. The tensors repeat one run of noise, so that the release's size takes only seconds."""
    rng = np.random.default_rng(0)
    noise = rng.standard_normal(_NOISE_VALUES, dtype=np.float32)
    for name, shape in (projector_shapes(geometry) | {ROUTER_BIASES: (model.layers, model.experts)}).items():
        is_matrix = len(shape) > 1 and name != ROUTER_BIASES
        deviation = math.prod(shape[1:]) ** -0.5 if is_matrix else _VECTOR_DEVIATION
        mean = float(len(shape) == 1 and name.endswith(".weight"))  # a norm's
        yield name, np.resize(np.roll(noise, rng.integers(_NOISE_VALUES)) * np.float32(deviation) + mean, shape)
