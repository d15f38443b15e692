"""Gives a chunk the embeddings of its images. The ranks share out those that are not cached, one for each at a time."""

import hashlib
import mmap
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, repeat
from pathlib import Path

import numpy as np
import torch
from cachetools import LRUCache
from numpy.typing import NDArray
from torch import Tensor

from v41.checkpoint.geometry import Geometry
from v41.checkpoint.projector import PATCH_VALUES, ROUTER_BIASES, VisionGeometry
from v41.comm.group import Group
from v41.errors import InputError
from v41.memory.experts.store import ExpertStore
from v41.memory.host_buffer import open_shared, shared_pool
from v41.model.image import MAX_SPAN_TOKENS, ImageSpan, pack_patches, plan_grid, unpack_patches
from v41.model.step import ImageRows, run_to_end
from v41.model.vision import Tower, TowerWeights, scratch_bytes, tower_dtype, weight_bytes
from v41.settings.machine import MIB

DECODED_BYTES = 512 * MIB
"""The packed patches that the API server keeps, which is also the most that one request may have."""

_CACHED_TOKENS = 8 * MAX_SPAN_TOKENS  # beyond a chunk's. A replay of the release's windows reaches back 5,080
_WARM_UP_PIXELS = 1920, 1080


@dataclass(frozen=True)
class SharedTower:
    """The tower's weights, and then the router's biases for images, in memory that all ranks map."""

    geometry: VisionGeometry
    half: bool
    path: Path
    identity: str  # a hash of that memory and the geometry

    @property
    def dtype(self) -> torch.dtype:
        return tower_dtype(self.half)


@contextmanager
def shared_tower(
    geometry: VisionGeometry, model: Geometry, values: Iterable[tuple[str, NDArray[np.float32]]], half: bool
) -> Iterator[SharedTower]:
    """Loads `values`, as `Projector.values` gives them. With `half`, the matrices become FP16."""
    dtype = tower_dtype(half)
    with shared_pool(_shared_bytes(geometry, model, dtype)) as path:
        mapping, weights, biases = _map(path, geometry, model, dtype)

        def checked() -> Iterator[tuple[str, NDArray[np.float32]]]:
            for name, array in values:
                if not np.abs(array).max() <= torch.finfo(dtype).max:
                    raise InputError(f"the projector is damaged: {name} has values that are NaN or out of range")
                if name == ROUTER_BIASES:
                    biases.copy_(torch.from_numpy(array))
                else:
                    yield name, array

        weights.fill(checked())
        digest = hashlib.sha256(repr(geometry).encode())
        digest.update(mapping)
        yield SharedTower(geometry, half, path, digest.hexdigest())


def image_host_bytes(geometry: VisionGeometry, model: Geometry, on_gpus: bool, world_size: int, chunk: int) -> int:
    """The weights, each rank's embeddings, and the API server's patches."""
    dtype = tower_dtype(on_gpus)
    embeddings = (chunk + _CACHED_TOKENS) * geometry.output_width * dtype.itemsize
    return _shared_bytes(geometry, model, dtype) + world_size * embeddings + DECODED_BYTES


class ImageEncoder:
    """Every rank makes every call, so all have the same embeddings in their caches, bit for bit."""

    def __init__(self, tower: SharedTower, model: Geometry, experts: ExpertStore, group: Group, chunk: int) -> None:
        _, self._weights, biases = _map(tower.path, tower.geometry, model, tower.dtype)
        self.router_biases = biases.to(group.device)
        self.encoded = 0
        self._experts = experts
        self._group = group
        self._cache: LRUCache[bytes, Tensor] = LRUCache(chunk + _CACHED_TOKENS, getsizeof=len)

    def rows_for(
        self, images: Sequence[ImageSpan], positions: range, shared: bool
    ) -> Generator[bool, None, tuple[ImageRows, ...]]:
        """The image positions among a chunk's `positions`. It yields False between the tower's blocks, to pause."""
        ahead = [image for image in images if image.stop > positions.start]
        own = [image for image in ahead if image.start < positions.stop]
        spans = {image.key: self._cache[image.key] for image in own if image.key in self._cache}
        while any(image.key not in spans for image in own):
            # Ranks that this chunk leaves idle take the images of the next.
            lacking = {image.key: image for image in own if image.key not in spans}
            lacking |= {image.key: image for image in ahead if image.key not in spans and image.key not in self._cache}
            batch = list(islice(lacking.values(), self._group.world_size))
            encoded = yield from self._encode(batch, shared)
            spans |= encoded
            self._cache.update(encoded)
            self.encoded += len(batch)
        return tuple(_rows_within(positions, image, spans[image.key]) for image in own)

    def warm_up(self) -> None:
        """Makes torch load the tower's kernels now, on every rank."""
        grid = plan_grid(*_WARM_UP_PIXELS, self._weights.geometry.min_pixels)
        black = ImageSpan(0, grid, b"", pack_patches(np.zeros((grid.rows * grid.columns, PATCH_VALUES), np.uint8)))
        run_to_end(self._encode([black] * self._group.world_size, shared=False))

    def _encode(self, batch: Sequence[ImageSpan], shared: bool) -> Generator[bool, None, dict[bytes, Tensor]]:
        weights, group = self._weights, self._group
        nbytes, no_tokens = scratch_bytes(weights.geometry, weights.dtype), [0] * len(self.router_biases)
        with self._experts.prefill(nbytes, no_tokens, None, shared) as memory:
            tower, result = Tower(weights, memory), None
            if group.rank < len(batch):
                image = batch[group.rank]
                for _ in tower.run(image.grid, unpack_patches(image.packed)):
                    yield False
                result = tower.span[: image.grid.tokens].cpu().to(weights.dtype, copy=True)
            else:
                yield from repeat(False, weights.geometry.blocks)  # all ranks must pause at the same places
            spans = {}
            for rank, image in enumerate(batch):
                span = tower.span[: image.grid.tokens].zero_()
                if rank == group.rank and result is not None:
                    span.copy_(result)
                spans[image.key] = group.all_reduce(span).cpu().to(weights.dtype, copy=True)
            return spans


def _rows_within(positions: range, image: ImageSpan, span: Tensor) -> ImageRows:
    start, stop = max(image.start, positions.start), min(image.stop, positions.stop)
    return ImageRows(start - positions.start, span[start - image.start : stop - image.start])


def _shared_bytes(geometry: VisionGeometry, model: Geometry, dtype: torch.dtype) -> int:
    return weight_bytes(geometry, dtype) + model.layers * model.experts * torch.float32.itemsize


def _map(
    path: Path, geometry: VisionGeometry, model: Geometry, dtype: torch.dtype
) -> tuple[mmap.mmap, TowerWeights, Tensor]:
    """It is not pinned: the copies are a small part of the tower's time, and page tables would take GPU memory."""
    mapping = open_shared(path, _shared_bytes(geometry, model, dtype))
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    biases = memory[weight_bytes(geometry, dtype) :].view(torch.float32).view(model.layers, model.experts)
    return mapping, TowerWeights(geometry, dtype, memory), biases
