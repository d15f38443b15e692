"""Cases for the dense matrices."""

import math
from dataclasses import dataclass, replace
from typing import Any

from gguf import GGMLQuantizationType as Type

from v41.checkpoint.formats import MXFP8, SUPPORTED_TYPES, block_values, row_bytes
from v41.checkpoint.geometry import Geometry
from v41.checkpoint.synth import RELEASE
from v41.checks.selftest.ops.case import FP16_BYTES, FP32_BYTES, Case, Cost, Operands, Work
from v41.checks.selftest.ops.draw import Draw
from v41.checks.selftest.ops.rules import FP16, FP32, Rule
from v41.checks.selftest.ops.table.sizes import BATCH_ROWS, CHUNK, DECODE, RANKS, TIMED, release_cost
from v41.ops.cuda.base import KernelOps
from v41.ops.cuda.tiling import Tiling
from v41.ops.interface import Ops
from v41.ops.matrix import Layout
from v41.ops.operands import SEQUENCE_ROWS
from v41.ops.rounds import ROUND_ROWS

_CROWDED = Tiling(deep_blocks=0, wide_blocks=0, small_tile_blocks=0)
_LARGE = 1024.0  # as the size of both inputs and gain: each fits FP16, and their product does not


@dataclass(frozen=True, kw_only=True)
class _MatrixCase(Case):
    type: Type
    shape: tuple[int, int]

    @property
    def layout(self) -> Layout:
        return Layout(self.type, *self.shape)


@dataclass(frozen=True, kw_only=True)
class Linear(_MatrixCase):
    op = "linear"
    per_token = ("x",)

    tokens: int
    inputs: range | None = None
    large: bool = False
    crowded: bool = False  # uses the kernels that a matrix which fills the card would get

    @property
    def token_count(self) -> int:
        return self.tokens

    @property
    def rules(self) -> dict[str, Rule]:
        return {"result": FP16}  # the result is FP32, but the weights pass through FP16

    @property
    def work(self) -> Work:
        rows, columns = self.shape
        activations = self.tokens * (columns * FP16_BYTES + rows * FP32_BYTES)
        return Work(self.layout.nbytes + activations, 2 * self.tokens * rows * columns)

    def operands(self, draw: Draw) -> Operands:
        size = _LARGE if self.large else 1.0
        weight = draw.matrix(self.layout, size, self.inputs)
        return {"x": draw.halves(self.tokens, len(weight.inputs), std=size), "weight": weight}

    def run(self, ops: Ops, operands: Operands) -> Any:
        return super().run(ops.with_tiling(_CROWDED) if self.crowded and isinstance(ops, KernelOps) else ops, operands)


@dataclass(frozen=True, kw_only=True)
class LinearPair(Linear):
    op = "linear_pair"

    second: tuple[Type, int]  # the second matrix's type and rows

    @property
    def rules(self) -> dict[str, Rule]:
        return {"result.0": FP16, "result.1": FP16}

    @property
    def work(self) -> Work:
        first, second = super().work, Linear(type=self.second[0], shape=self._second_shape, tokens=self.tokens).work
        return Work(first.moved_bytes + second.moved_bytes, first.flops + second.flops)

    @property
    def _second_shape(self) -> tuple[int, int]:
        return self.second[1], self.shape[1]

    def operands(self, draw: Draw) -> Operands:
        x, first = super().operands(draw).values()
        return {"x": x, "first": first, "second": draw.matrix(Layout(self.second[0], *self._second_shape))}


@dataclass(frozen=True, kw_only=True)
class GroupedLinear(_MatrixCase):
    op = "grouped_linear"
    per_token = ("x",)

    groups: int
    tokens: int

    @property
    def geometry(self) -> Geometry:
        return replace(RELEASE, output_rank=self.layout.rows // self.groups)

    @property
    def token_count(self) -> int:
        return self.tokens

    @property
    def rules(self) -> dict[str, Rule]:
        return {"result": FP16}

    @property
    def work(self) -> Work:
        rows, columns = self.shape
        activations = self.tokens * (self.groups * columns + rows) * FP16_BYTES
        return Work(self.layout.nbytes + activations, 2 * self.tokens * rows * columns)

    def operands(self, draw: Draw) -> Operands:
        return {"x": draw.halves(self.tokens, self.groups, self.layout.columns), "weight": draw.matrix(self.layout)}


@dataclass(frozen=True, kw_only=True)
class Dequantize(_MatrixCase):
    op = "dequantize"
    per_token = ()

    @property
    def token_count(self) -> int:
        return 1  # the matrix is one operand, which cannot be cut

    @property
    def rules(self) -> dict[str, Rule]:
        return {"result": FP16}

    @property
    def work(self) -> Work:
        return Work(self.layout.nbytes + math.prod(self.shape) * FP16_BYTES, math.prod(self.shape))

    def operands(self, draw: Draw) -> Operands:
        return {"matrix": draw.matrix(self.layout)}


@dataclass(frozen=True, kw_only=True)
class Embed(_MatrixCase):
    """Embeds tokens, the first of which lie on both sides of both ends of the table."""

    op = "embed"
    per_token = ("tokens",)

    tokens: int
    first_token: int = 0

    @property
    def geometry(self) -> Geometry:
        return replace(RELEASE, hidden_size=self.layout.columns)

    @property
    def token_count(self) -> int:
        return self.tokens

    @property
    def rules(self) -> dict[str, Rule]:
        return {"result": FP32}

    @property
    def work(self) -> Work:
        columns = self.layout.columns
        return Work(self.tokens * (row_bytes(self.type, columns) + columns * FP32_BYTES), self.tokens * columns)

    def operands(self, draw: Draw) -> Operands:
        first, stop = self.first_token, self.first_token + self.layout.rows
        tokens = draw.integers(first, stop, self.tokens).int()
        edges = [stop - 1, stop, first, max(first - 1, 0)][: self.tokens]
        tokens[: len(edges)] = tokens.new_tensor(edges)
        return {"table": draw.matrix(self.layout), "tokens": tokens, "first_token": first}

    def copies(self, operands: Operands, count: int) -> list[Operands]:
        """Operands for timed calls. A call reads little of the table, so they share it, and each takes other rows."""
        first, rows = self.first_token, self.layout.rows
        return [operands | {"tokens": first + (operands["tokens"] + index) % rows} for index in range(count)]


def _ragged_columns(weight_type: Type) -> int:
    """An odd number of the shortest pieces that a row may be made of."""
    return 768 if block_values(weight_type) == 256 else 352


_QUERY = (8192, 1280)
_OUTPUT = (5120, 2048)
_HEAD = (RELEASE.vocab_size // RANKS, RELEASE.hidden_size)
_WHOLE_HEAD = (RELEASE.vocab_size, RELEASE.hidden_size)
_TAPS = (RELEASE.hidden_size // RANKS, 3 * RELEASE.hidden_size)
_ENGRAM_ROW = 6144
_DENSE_TYPES = (Type.Q8_0, Type.Q5_K)
_LINEAR_TYPES = (*SUPPORTED_TYPES, MXFP8)
_ONE_SIZE_A_TILE = (3, 67)
_TILE_EDGES = (1, SEQUENCE_ROWS, 7, 8, 9, 16, 17, 32, 33, 64, 65, 97, 128, 129, 257)
_OTHER_RELEASE_MATRICES = (
    (Type.Q8_0, (1280, 5120)),  # wq_a
    (Type.Q8_0, (512, 5120)),  # wkv
    (Type.BF16, (384, 5120)),  # the router
    (Type.BF16, (4096, 1280)),  # index queries
    (Type.BF16, (32, 5120)),  # index weights
    (Type.BF16, (128, 512)),  # index keys
)

CASES: list[Case] = [
    *(
        Linear(type=type, shape=(37, _ragged_columns(type)), tokens=tokens, cost=Cost.QUICK)
        for type in _LINEAR_TYPES
        for tokens in _ONE_SIZE_A_TILE
    ),
    *(
        Linear(type=type, shape=(37, _ragged_columns(type)), tokens=tokens, crowded=True, cost=Cost.QUICK)
        for type in _LINEAR_TYPES
        for tokens in (2, 19, 67)
    ),
    *(
        Linear(type=Type.Q5_K, shape=(259, 512), tokens=tokens, crowded=crowded)
        for tokens in _TILE_EDGES
        for crowded in (False, True)
    ),
    *(Linear(type=type, shape=(37, 2304), tokens=tokens) for type in _DENSE_TYPES for tokens in (5, 9)),
    *(Linear(type=Type.F16, shape=(4, 32), tokens=tokens) for tokens in _ONE_SIZE_A_TILE),
    *(
        Linear(type=type, shape=(72, 512), tokens=tokens, inputs=range(200, 456))
        for type in _LINEAR_TYPES
        for tokens in _ONE_SIZE_A_TILE
    ),
    *(
        Linear(type=Type.Q5_K, shape=(128, 256), tokens=tokens, inputs=inputs)
        for inputs in (range(64), range(64, 128), range(248, 256))
        for tokens in _ONE_SIZE_A_TILE
    ),
    *(
        Linear(type=type, shape=(64, 1024), tokens=tokens, large=True)
        for type in (Type.Q5_K, Type.BF16, MXFP8)
        for tokens in _ONE_SIZE_A_TILE
    ),
    *(
        Linear(type=type, shape=shape, tokens=tokens, cost=release_cost(tokens), timed=True)
        for shape in (_QUERY, _OUTPUT)
        for type in _DENSE_TYPES
        for tokens in TIMED
    ),
    Linear(type=Type.Q5_K, shape=_OUTPUT, tokens=48, cost=Cost.GPU, timed=True),
    *(
        Linear(type=type, shape=shape, tokens=tokens, cost=release_cost(tokens), timed=True)
        for type, shape in _OTHER_RELEASE_MATRICES
        for tokens in (SEQUENCE_ROWS, CHUNK)
    ),
    *(Linear(type=Type.Q8_0, shape=(512, 5120), tokens=tokens) for tokens in (33, 130)),
    *(
        Linear(type=type, shape=_HEAD, tokens=tokens, cost=Cost.GPU, timed=True)
        for type in _DENSE_TYPES
        for tokens in DECODE
    ),
    *(
        Linear(type=Type.Q5_K, shape=shape, tokens=tokens, cost=Cost.GPU)
        for shape in ((25600, _ENGRAM_ROW // RANKS), (32768, 1280), (5120, 8192))
        for tokens in (SEQUENCE_ROWS, 40, 1000)
    ),
    *(Linear(type=MXFP8, shape=shape, tokens=SEQUENCE_ROWS, cost=Cost.GPU, timed=True) for shape in (_QUERY, _OUTPUT)),
    *(
        Linear(type=MXFP8, shape=_TAPS, tokens=tokens, cost=Cost.GPU, timed=True)
        for tokens in (SEQUENCE_ROWS, 48, RELEASE.window, 300, 2048)
    ),
    # Unsloth's builds have Q6_K matrices and an F32 router.
    *(Linear(type=Type.Q6_K, shape=(259, 512), tokens=tokens) for tokens in (SEQUENCE_ROWS, 17, 129)),
    Linear(type=Type.Q6_K, shape=(128, 256), tokens=SEQUENCE_ROWS, inputs=range(64, 128)),
    Linear(type=Type.F32, shape=(384, 512), tokens=17, in_round=True),
    *(
        Linear(type=type, shape=shape, tokens=tokens, cost=Cost.GPU)
        for type, shape in ((Type.F32, (384, 5120)), (Type.Q6_K, _QUERY), (Type.Q6_K, _OUTPUT), (Type.Q6_K, _HEAD))
        for tokens in (SEQUENCE_ROWS, 40, 1000)
    ),
    # On a GPU these go through cuBLAS, but for the last tokens. The largest is dequantised in several runs of rows.
    Linear(type=Type.Q5_K, shape=(37, 256), tokens=1027, inputs=range(64, 128), large=True),
    GroupedLinear(type=Type.Q8_0, shape=(2 * 40, 64), groups=2, tokens=1024),
    Linear(type=Type.BF16, shape=(37, 64), tokens=1601),  # its two calls overlap
    Linear(type=Type.Q8_0, shape=(25600, _ENGRAM_ROW // RANKS), tokens=2150, cost=Cost.GPU),
    *(
        Linear(type=Type.Q5_K, shape=_OUTPUT, tokens=tokens, cost=Cost.GPU, timed=True)  # too few tokens for cuBLAS
        for tokens in (128, 1000)
    ),
    Linear(type=Type.Q5_K, shape=_WHOLE_HEAD, tokens=2, cost=Cost.GPU),
    LinearPair(type=Type.Q8_0, shape=(37, 288), second=(Type.Q8_0, 21), tokens=3, cost=Cost.QUICK),
    *(
        LinearPair(type=Type.Q5_K, shape=(32, 256), second=(other, 40), tokens=tokens)
        for other in (Type.Q5_K, Type.BF16)
        for tokens in (SEQUENCE_ROWS, 9, 65)
    ),
    LinearPair(type=Type.Q8_0, shape=(37, 1056), second=(Type.Q8_0, 70), tokens=SEQUENCE_ROWS),
    *(
        LinearPair(type=Type.Q8_0, shape=(rows, 96), second=(Type.Q8_0, 133), tokens=130, crowded=crowded)
        for rows, crowded in ((128, False), (131, True))
    ),
    LinearPair(type=Type.Q5_K, shape=(37, 2048), second=(Type.Q5_K, 21), tokens=97, crowded=True),  # deep and narrow
    *(
        LinearPair(type=Type.Q8_0, shape=(1280, 5120), second=(Type.Q8_0, 512), tokens=tokens, cost=Cost.GPU)
        for tokens in (150, 511)
    ),
    LinearPair(type=Type.Q8_0, shape=(1280, 5120), second=(Type.Q8_0, 512), tokens=6, cost=Cost.GPU, timed=True),
    *(GroupedLinear(type=type, shape=(3 * 40, 512), groups=3, tokens=3, cost=Cost.QUICK) for type in _LINEAR_TYPES),
    *(
        GroupedLinear(type=type, shape=(3 * 136, 256), groups=3, tokens=tokens)
        for type in (Type.Q5_K, Type.Q8_0, Type.BF16)
        for tokens in (16, 17, 64, 65, 129)
    ),
    GroupedLinear(type=Type.Q5_K, shape=(64, 1024), groups=1, tokens=5),
    *(
        GroupedLinear(
            type=Type.Q5_K, shape=(2048, 4096), groups=2, tokens=tokens, cost=release_cost(tokens), timed=True
        )
        for tokens in TIMED
    ),
    *(
        GroupedLinear(type=Type.Q5_K, shape=(8192, 4096), groups=8, tokens=tokens, cost=Cost.GPU)
        for tokens in (SEQUENCE_ROWS, 40, 1000)
    ),
    *(Dequantize(type=type, shape=(37, _ragged_columns(type)), cost=Cost.QUICK) for type in SUPPORTED_TYPES),
    *(
        Dequantize(type=Type.IQ4_NL, shape=(rows, _ENGRAM_ROW // RANKS), cost=release_cost(rows), timed=True)
        for rows in (*DECODE, CHUNK)
    ),
    *(
        Embed(type=type, shape=(37, _ragged_columns(type)), tokens=5, first_token=100, cost=Cost.QUICK)
        for type in SUPPORTED_TYPES
    ),
    Embed(type=Type.Q8_0, shape=(37, 32), tokens=131),
    *(
        Embed(type=Type.Q5_K, shape=_HEAD, tokens=tokens, first_token=_HEAD[0], cost=release_cost(tokens), timed=True)
        for tokens in (SEQUENCE_ROWS, CHUNK)
    ),
    Embed(type=Type.F32, shape=_WHOLE_HEAD, tokens=40, cost=Cost.GPU),  # its last rows lie past 2³¹ bytes
    Linear(type=Type.Q8_0, shape=(37, 1056), tokens=17, in_round=True, cost=Cost.QUICK),
    Linear(type=Type.Q5_K, shape=(4100, 256), tokens=17, in_round=True, crowded=True),
    LinearPair(type=Type.Q8_0, shape=(37, 1056), second=(Type.Q8_0, 70), tokens=ROUND_ROWS, in_round=True),
    GroupedLinear(type=Type.Q5_K, shape=(3 * 40, 1024), groups=3, tokens=17, in_round=True),
    *(
        Linear(type=type, shape=shape, tokens=BATCH_ROWS, in_round=True, cost=Cost.GPU, timed=True)
        for type, shape in (*_OTHER_RELEASE_MATRICES, (Type.Q8_0, _QUERY), (Type.Q8_0, _OUTPUT), (Type.Q5_K, _HEAD))
    ),
]
