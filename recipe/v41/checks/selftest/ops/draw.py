"""Seeded random operands. No shape depends on a value, so the meta device can walk the largest case for nothing."""

import math
from functools import lru_cache

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor
from torch.nn.functional import pad

from v41.checkpoint.formats import block_values
from v41.checkpoint.synth import random_blocks
from v41.checks.selftest.ops.tokens import Tokens
from v41.ops.matrix import Layout, Matrix
from v41.ops.operands import Rounding, Rows
from v41.ops.reference.packing import pack
from v41.ops.reference.rounding import apply_rounding

# Large operands are gathered on the device from small pools, which costs far less than drawing each value.
_WEIGHT_POOL_VALUES = 1 << 18  # reaches every entry of the largest codebook
_SHORTEST_PIECE = 32
_CACHE_POOL_ROWS = 1024

_EXPONENT_BIAS, _MANTISSA_BITS = 127, 23

# Ordinary; past FP16's range, with squares far past it; so small that ε counts; nothing at all.
_EXTREME_MAGNITUDES = (1.0, 3e5, 1e-10, 0.0)


class Draw:
    def __init__(self, device: torch.device, generator: torch.Generator, changed: bool) -> None:
        self.device = device
        self._generator = generator
        self._source = device if device.type == "meta" else generator.device
        self._changed = changed

    def normal(self, *shape: int, std: float = 1.0) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._source).to(self.device).mul_(std)

    def halves(self, *shape: int, std: float = 1.0) -> Tensor:
        return self.normal(*shape, std=std).half()

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self._source).to(self.device)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator, device=self._source).to(self.device)

    def powers_of_two(self, low: int, high: int, *shape: int) -> Tensor:
        """From their bits: on a GPU, torch would compile `exp2` at every start that finds no cache."""
        return ((self.integers(low, high, *shape).int() + _EXPONENT_BIAS) << _MANTISSA_BITS).view(torch.float32)

    def permutation(self, count: int) -> Tensor:
        return self.uniform(count).argsort(stable=True)

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    def unwritten(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """A tensor filled with a value that no op stores."""
        filler = math.nan if dtype.is_floating_point else torch.iinfo(dtype).max
        return torch.full(shape, filler, dtype=dtype, device=self.device)

    def norm(self, width: int) -> Tensor:
        return self.uniform(width) + 0.5

    def magnitudes(self, tokens: int, extreme: bool) -> Tensor:
        """A scale factor for each token: 1, or with `extreme` a cycle of huge, tiny and zero ones."""
        cycle = torch.tensor(_EXTREME_MAGNITUDES if extreme else (1.0,), device=self.device)
        return cycle[(self.arange(tokens) + int(self._changed)) % len(cycle)]

    def rows(self, tokens: Tokens, max_seq_len: int | None = None) -> Rows:
        positions = [position for run in tokens.runs for position in run.positions(self._changed)]
        slots = [(run.slot + self._changed) % tokens.slot_count for run in tokens.runs for _ in range(run.count)]
        on_device = (torch.tensor(each, dtype=torch.int32, device=self.device) for each in (positions, slots))
        return Rows(next(on_device), next(on_device), max_seq_len or tokens.max_seq_len)

    def subsets(self, counts: Tensor, limit: int, size: int, with_last: bool = False) -> Tensor:
        """For each of `counts` ≤ `limit`, up to `size` numbers below it: int32, rising, padded with -1."""
        numbers, counts = self.arange(max(limit, size)), counts[:, None]
        merit = self.uniform(len(counts), len(numbers)).masked_fill_(numbers >= counts, -1)
        if with_last:
            merit.masked_fill_(numbers == counts - 1, 1)
        chosen = merit.topk(size).indices.sort().values
        return chosen.masked_fill(chosen >= counts, -1).int().contiguous()

    def cache(self, readable: Tensor, width: int, rounding: Rounding, std: float = 1.0, packed: bool = False) -> Tensor:
        """A cache with rounded rows where `readable` [slots, capacity], and NaN elsewhere."""
        pool = pad(self.normal(_CACHE_POOL_ROWS, width, std=std), (0, 0, 0, 1), value=math.nan)
        picks = self.integers(0, _CACHE_POOL_ROWS, *readable.shape).masked_fill_(~readable, _CACHE_POOL_ROWS)
        return (pack(pool, rounding) if packed else apply_rounding(pool, rounding).half())[picks]

    def marks(self, slot_count: int, capacity: int, slots: Tensor, indices: Tensor) -> Tensor:
        """bool [slots, capacity], set at each token's `indices` [T, n] in its slot. An index of -1 sets nothing."""
        marked = torch.zeros(slot_count, capacity + 1, dtype=torch.bool, device=self.device)
        marked[slots[:, None].long(), indices.long()] = True
        return marked[:, :capacity]

    def blocks(self, layout: Layout, std: float, count: int = 1) -> Tensor:
        """ggml blocks [count, rows, row bytes]."""
        piece = max(block_values(layout.type), _SHORTEST_PIECE)
        pool = _weight_pool(layout.type, piece, std).to(self.device)
        picks = self.integers(0, len(pool), count * layout.rows * layout.columns // piece)
        return pool.index_select(0, picks).view(count, layout.rows, -1)

    def matrix(self, layout: Layout, gain: float = 1.0, inputs: range | None = None) -> Matrix:
        """A matrix whose outputs are `gain` times as large as its inputs."""
        blocks = self.blocks(layout, gain / math.sqrt(layout.columns))[0]
        return Matrix.from_blocks(layout, blocks, self.device, inputs)


@lru_cache(maxsize=64)
def _weight_pool(weight_type: Type, piece: int, std: float) -> Tensor:
    rng = np.random.default_rng(weight_type.value)
    return torch.from_numpy(random_blocks(weight_type, _WEIGHT_POOL_VALUES // piece, piece, rng, std))
