"""The vision tower and the aligner, in plain torch. docs/images.md has the maths.

Products take the weights' dtype, which is FP16 on a GPU. The residual, the norms and the rotation are always FP32, as
the residual's squares overflow FP16. The weights stay in host memory, and each stage is copied in just before its use.
"""

import math
from collections.abc import Generator, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention, silu

from v41.checkpoint.catalog import Shape
from v41.checkpoint.projector import CELL_PATCHES, HEAD_DIM, PATCH_VALUES, VisionGeometry, stage_shapes
from v41.model.image import MAX_PATCHES, MAX_SPAN_TOKENS, Grid
from v41.model.step import tiles
from v41.ops.workspace import StackWorkspace, aligned

TILE_PATCHES = 2048
"""A block takes the patches in tiles of this many, which bounds its scratch."""

_ROPE_BASE = 10_000
_FREQUENCIES = HEAD_DIM // 4  # for the row, and as many for the column

_Layout = Mapping[str, tuple[Shape, torch.dtype]]
_Stage = Mapping[str, Tensor]


def tower_dtype(on_gpu: bool) -> torch.dtype:
    return torch.float16 if on_gpu else torch.float32


def weight_bytes(geometry: VisionGeometry, dtype: torch.dtype) -> int:
    return sum(map(_nbytes, _stage_layouts(geometry, dtype).values()))


def scratch_bytes(geometry: VisionGeometry, dtype: torch.dtype) -> int:
    """What the largest image needs on the device."""
    return _nbytes(_scratch_layout(geometry, dtype))


class TowerWeights:
    """The weights in `memory`, which is uint8 on the host. Each stage is one run of bytes."""

    def __init__(self, geometry: VisionGeometry, dtype: torch.dtype, memory: Tensor) -> None:
        self.geometry = geometry
        self.dtype = dtype
        self._layouts = _stage_layouts(geometry, dtype)
        sizes = list(map(_nbytes, self._layouts.values()))
        self._stages = dict(zip(self._layouts, memory[: sum(sizes)].split(sizes), strict=True))

    def fill(self, values: Iterable[tuple[str, NDArray[np.float32]]]) -> None:
        targets = {
            prefix + name: target
            for prefix, layout in self._layouts.items()
            for name, target in _views(layout, self._stages[prefix]).items()
        }
        for name, array in values:
            targets.pop(name).copy_(torch.from_numpy(array))
        assert not targets

    def fetch(self, prefix: str, buffer: Tensor) -> _Stage:
        """Copies a stage to `buffer`, and gives its tensors there."""
        stage = self._stages[prefix]
        return _views(self._layouts[prefix], buffer[: len(stage)].copy_(stage))


class _Scratch(NamedTuple):
    """N stands for the most patches, T for a tile's, and S for the most tokens of a span."""

    weights: Tensor  # uint8, the current stage
    x: Tensor  # FP32 [N, C], the residual
    qkv: Tensor  # [3, N, C]
    rotation: Tensor  # FP32 [2, N, HEAD_DIM / 2], cosines and sines
    floats: Tensor  # FP32 [2, T, C]
    rows: Tensor  # [2, T, C]
    pixels: Tensor  # [T, PATCH_VALUES]
    hidden: Tensor  # [2, T, MLP]
    cells: Tensor  # [2, S, D]
    span: Tensor  # FP32 [S, D]


class Tower:
    """The pass of one image, in `memory` on the device."""

    def __init__(self, weights: TowerWeights, memory: Tensor) -> None:
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False  # partial sums stay FP32
        self._weights = weights
        self._geometry = weights.geometry
        self._scratch = _Scratch(**_views(_scratch_layout(weights.geometry, weights.dtype), memory))

    @property
    def span(self) -> Tensor:
        """FP32 [MAX_SPAN_TOKENS, D]. After `run`, its first rows are the embeddings of the image's positions."""
        return self._scratch.span

    def run(self, grid: Grid, patches: NDArray[np.uint8]) -> Generator[None, None, None]:
        """Yields before each block, so that it can pause there."""
        x = self._scratch.x[: len(patches)]
        self._embed(patches, x)
        rotation = self._scratch.rotation[:, : len(x)].copy_(_rotation(grid))
        for block in range(self._geometry.blocks):
            yield
            w = self._fetch(f"v.blk.{block}.")
            self._attend(w, x, rotation)
            self._feed_forward(w, x)
        self._delimit(self._align(self._join_cells(x, grid)), grid)

    def _fetch(self, prefix: str) -> _Stage:
        return self._weights.fetch(prefix, self._scratch.weights)

    def _embed(self, patches: NDArray[np.uint8], x: Tensor) -> None:
        w, values = self._fetch("v.patch_embd."), pixel_values().to(self._weights.dtype).numpy()
        for tile in tiles(len(x), TILE_PATCHES):
            count = len(x[tile])
            pixels = self._scratch.pixels[:count].copy_(torch.from_numpy(values[patches[tile]]))
            x[tile] = _linear(pixels, w["weight"].flatten(1), w["bias"], self._scratch.rows[0, :count])

    def _attend(self, w: _Stage, x: Tensor, rotation: Tensor) -> None:
        qkv = self._scratch.qkv[:, : len(x)]
        weights, biases = w["attn_qkv.weight"].chunk(3), w["attn_qkv.bias"].chunk(3)
        for tile in tiles(len(x), TILE_PATCHES):
            y = self._norm(x[tile], w["ln1.weight"])
            for out, weight, bias in zip(qkv[:, tile], weights, biases, strict=True):
                _linear(y, weight, bias, out)
            for out in qkv[:2, tile]:
                self._rotate(out, *rotation[:, tile])
        q, k, v = (each.view(1, len(x), -1, HEAD_DIM).transpose(1, 2) for each in qkv)
        for tile in tiles(len(x), TILE_PATCHES):
            # Neither kernel stores the scores. On a GPU it is named, as a newer card would choose one that Volta lacks.
            with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION if x.is_cuda else SDPBackend.FLASH_ATTENTION):
                heads = scaled_dot_product_attention(q[:, :, tile], k, v)[0].transpose(0, 1)
            joined, out = self._scratch.rows[:, : len(heads)]
            joined.view(heads.shape).copy_(heads)
            x[tile].add_(_linear(joined, w["attn_out.weight"], w["attn_out.bias"], out))

    def _feed_forward(self, w: _Stage, x: Tensor) -> None:
        for tile in tiles(len(x), TILE_PATCHES):
            y = self._norm(x[tile], w["ln2.weight"])
            gate, up = self._scratch.hidden[:, : len(y)]
            torch.mm(y, w["ffn_gate.weight"].T, out=gate)
            torch.mm(y, w["ffn_up.weight"].T, out=up)
            hidden = silu(gate, inplace=True).mul_(up)
            x[tile].add_(torch.mm(hidden, w["ffn_down.weight"].T, out=self._scratch.rows[1, : len(y)]))

    def _join_cells(self, x: Tensor, grid: Grid) -> Tensor:
        """Each cell's normed patches, channel first: [cells, 9C]. A patch beyond the grid counts as zero."""
        (rows, columns), width, norm = grid.cells, self._geometry.width, self._fetch("v.post_ln.")["weight"]
        z, joined = self._scratch.qkv[0, : len(x)], self._scratch.qkv[1, : rows * columns * CELL_PATCHES**2].zero_()
        for tile in tiles(len(x), TILE_PATCHES):
            z[tile] = self._norm(x[tile], norm)
        by_place = joined.view(rows, columns, width, CELL_PATCHES, CELL_PATCHES)
        for i, j in np.ndindex(CELL_PATCHES, CELL_PATCHES):
            patches = z.view(*grid, width)[i::CELL_PATCHES, j::CELL_PATCHES]
            by_place[: patches.shape[0], : patches.shape[1], :, i, j] = patches
        return joined.view(rows * columns, -1)

    def _align(self, cells: Tensor) -> Tensor:
        hidden, out = self._scratch.cells[:, : len(cells)]
        w = self._fetch("mm.1.")
        torch.ops.aten.gelu_(_linear(cells, w["weight"], w["bias"], hidden))
        w = self._fetch("mm.2.")
        return _linear(hidden, w["weight"], w["bias"], out)

    def _delimit(self, embeddings: Tensor, grid: Grid) -> None:
        w, span, (rows, columns) = self._fetch("v."), self.span[: grid.tokens], grid.cells
        lines = span[1:-1].view(rows, columns + 1, -1)
        span[0] = w["token_embd.img_start"]
        lines[:, :-1] = embeddings.view(rows, columns, -1)
        lines[:, -1] = w["image_newline"]
        span[-1] = w["token_embd.img_end"]

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        """For one tile. The result lasts until the next call."""
        floats = self._scratch.floats[0, : len(x)]
        scale = torch.mul(x, x, out=floats).mean(1, keepdim=True).add_(self._geometry.norm_eps).rsqrt_()
        return self._scratch.rows[0, : len(x)].copy_(torch.mul(x, scale, out=floats).mul_(weight))

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Rotates a tile in place. A head's first half is paired with its second."""
        before, after = self._scratch.floats[:, : len(x)]
        u, v = before.copy_(x).view(len(x), -1, 2, HEAD_DIM // 2).unbind(2)
        first, second = after.view(len(x), -1, 2, HEAD_DIM // 2).unbind(2)
        torch.mul(u, cos[:, None], out=first).addcmul_(v, sin[:, None], value=-1)
        torch.mul(u, sin[:, None], out=second).addcmul_(v, cos[:, None])
        x.copy_(after)


def pixel_values() -> Tensor:
    """The tower's input for each byte. The reference rounds it to BF16, which makes it exact in FP16."""
    return ((torch.arange(256) / 255 - 0.5) / 0.5).bfloat16().float()


def _linear(x: Tensor, weight: Tensor, bias: Tensor, out: Tensor) -> Tensor:
    return torch.addmm(bias, x, weight.T, out=out)


def _rotation(grid: Grid) -> Tensor:
    frequencies = _ROPE_BASE ** -(torch.arange(_FREQUENCIES) / _FREQUENCIES)
    places = torch.cartesian_prod(torch.arange(grid.rows), torch.arange(grid.columns))
    angles = (places[:, :, None] * frequencies).flatten(1)
    return torch.stack([angles.cos(), angles.sin()])


def _stage_layouts(geometry: VisionGeometry, dtype: torch.dtype) -> dict[str, _Layout]:
    def entry(name: str, shape: Shape) -> tuple[Shape, torch.dtype]:
        return shape, dtype if len(shape) > 1 or name.endswith("bias") else torch.float32

    return {
        prefix: {name: entry(name, shape) for name, shape in stage.items()}
        for prefix, stage in stage_shapes(geometry).items()
    }


def _scratch_layout(geometry: VisionGeometry, dtype: torch.dtype) -> _Layout:
    width, span = geometry.width, (MAX_SPAN_TOKENS, geometry.output_width)
    return {
        "weights": ((max(map(_nbytes, _stage_layouts(geometry, dtype).values())),), torch.uint8),
        "x": ((MAX_PATCHES, width), torch.float32),
        "qkv": ((3, MAX_PATCHES, width), dtype),
        "rotation": ((2, MAX_PATCHES, HEAD_DIM // 2), torch.float32),
        "floats": ((2, TILE_PATCHES, width), torch.float32),
        "rows": ((2, TILE_PATCHES, width), dtype),
        "pixels": ((TILE_PATCHES, PATCH_VALUES), dtype),
        "hidden": ((2, TILE_PATCHES, geometry.mlp_width), dtype),
        "cells": ((2, *span), dtype),
        "span": (span, torch.float32),
    }


def _nbytes(layout: _Layout) -> int:
    return sum(aligned(math.prod(shape) * dtype.itemsize) for shape, dtype in layout.values())


def _views(layout: _Layout, memory: Tensor) -> dict[str, Tensor]:
    stack = StackWorkspace()
    stack.begin_pass(memory)
    return {name: stack.take(shape, dtype) for name, (shape, dtype) in layout.items()}
