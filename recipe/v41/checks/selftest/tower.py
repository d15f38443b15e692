"""The vision tower on a GPU in FP16, against the same on the CPU in FP32."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from v41.checkpoint.projector import PATCH_VALUES, RELEASE_VISION, ROUTER_BIASES, VisionGeometry, vision_for
from v41.checkpoint.synth.geometries import RELEASE, TINY
from v41.checkpoint.synth.tower import random_tower
from v41.model.image import Grid
from v41.model.step import run_to_end
from v41.model.vision import Tower, TowerWeights, scratch_bytes, weight_bytes

TOWER_CASE = "tower"
TOLERANCE = 0.003
"""Of an embedding's relative error, as in the conformance data's rule for FP16."""

_GRID = Grid(41, 53)  # more than one tile, and no whole number of cells either way


def tower_problems(device: torch.device, quick: bool) -> list[str]:
    """Two blocks of the release's widths, or with `quick` of small ones."""
    geometry = vision_for(TINY) if quick else replace(RELEASE_VISION, blocks=2)
    patches = np.random.default_rng(0).integers(256, size=(_GRID.rows * _GRID.columns, PATCH_VALUES), dtype=np.uint8)
    expected = _embeddings(geometry, torch.float32, torch.device("cpu"), patches)
    try:
        found = _embeddings(geometry, torch.float16, device, patches)
    except RuntimeError as error:  # such as a kernel that this torch lacks for the card
        return [f"raised {type(error).__name__}: {error}"]
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    if wrong := int((~(errors <= TOLERANCE)).sum()):
        return [f"{wrong} of {len(errors)} embeddings are off by more than {TOLERANCE}, up to {errors.max():.3g}"]
    return []


def random_weights(geometry: VisionGeometry, dtype: torch.dtype) -> TowerWeights:
    weights = TowerWeights(geometry, dtype, torch.empty(weight_bytes(geometry, dtype), dtype=torch.uint8))
    weights.fill((name, values) for name, values in random_tower(geometry, RELEASE) if name != ROUTER_BIASES)
    return weights


def _embeddings(geometry: VisionGeometry, dtype: torch.dtype, device: torch.device, patches: np.ndarray) -> Tensor:
    memory = torch.full((scratch_bytes(geometry, dtype),), 0xFF, dtype=torch.uint8, device=device)  # NaN
    tower = Tower(random_weights(geometry, dtype), memory)
    run_to_end(tower.run(_GRID, patches))
    return tower.span[: _GRID.tokens].cpu()
