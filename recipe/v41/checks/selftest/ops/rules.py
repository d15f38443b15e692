"""When a backend's tensor agrees with the reference's. A *row* is a vector along the last axis."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from v41.ops.operands import ROUNDING_BLOCKS, Rounding
from v41.ops.reference.packing import values_of

_FP16_LEAST_STEP = 2.0**-24
_OUTLIER = 8  # how far one value's error may exceed the tolerance: 1e8 normal draws reach 6 deviations
_FLIPPED_BLOCK_SHARE = 1e-3


class Rule(ABC):
    def disagreement(self, got: Tensor, want: Tensor) -> str | None:
        if got.shape != want.shape:
            return f"has the shape {list(got.shape)}, not {list(want.shape)}"
        if not got.is_floating_point():
            return _differences(got != want, got, want, "differ")
        # The reference leaves NaN in just those places that an op must not write.
        written = ~want.isnan()
        return (
            _differences(written & ~got.isfinite(), got, want, "are unwritten or not finite")
            or _differences(~written & ~got.isnan(), got, want, "were written but must be left alone")
            or self._compare(got.where(written, 0), want.where(written, 0), written)
        )

    @abstractmethod
    def _compare(self, got: Tensor, want: Tensor, written: Tensor) -> str | None:
        """Describes how the tensors differ, if they do. Both are finite, and zero where not `written`."""


class Exact(Rule):
    def _compare(self, got: Tensor, want: Tensor, written: Tensor) -> str | None:
        return _differences(got != want.to(got.dtype), got, want, "differ")


@dataclass(frozen=True)
class Close(Rule):
    """‖got − want‖ ≤ tolerance · ‖want‖ in each row, and no single value stands out: in a long row one could hide."""

    tolerance: float

    def _compare(self, got: Tensor, want: Tensor, written: Tensor) -> str | None:
        want = want.float()
        errors = (got.float() - want).abs_()
        if got.dtype == torch.float16:  # its subnormals have no relative precision
            errors = errors.sub_(_FP16_LEAST_STEP).clamp_(min=0)
        row_errors, row_sizes = (torch.linalg.vector_norm(each, dim=-1, keepdim=True) for each in (errors, want))
        wrong = row_errors > self.tolerance * row_sizes
        if wrong.any():
            relative = (row_errors / row_sizes).where(wrong, 0)
            return (
                f"{int(wrong.sum())} of {wrong.numel()} rows are off by more than {self.tolerance:g}; "
                f"the worst, {_index_of_greatest(relative)[:-1]}, by {float(relative.max()):.3g}"
            )
        typical = row_sizes / written.sum(-1, keepdim=True).clamp(min=1).sqrt()
        outliers = errors > self.tolerance * (want.abs() + _OUTLIER * typical)
        return _differences(outliers, got, want, "are far off in a row that is otherwise right")


@dataclass(frozen=True)
class Rounded(Rule):
    """Equal, but for rare flips to the next code.

    A norm or RoPE ahead of the rounding differs by about 2e-7 between backends, and E4M3's codes are 1e-1 apart. So a
    value flips a few times in 1e6, and a block of 32 about once in 1e4. One block may flip in a tensor of any size.
    """

    block: int
    step: float  # the widest gap between codes, as a share of the block's largest value

    def _compare(self, got: Tensor, want: Tensor, written: Tensor) -> str | None:
        got, want = (torch.unflatten(each.to(got.dtype).float(), -1, (-1, self.block)) for each in (got, want))
        errors = (got - want).abs_()
        largest = torch.maximum(got.abs(), want.abs()).amax(-1, keepdim=True)
        leaps = errors > self.step * largest
        if found := _differences(leaps.flatten(-2), got.flatten(-2), want.flatten(-2), "are more than a step off"):
            return found
        flipped, blocks = int(errors.any(-1).sum()), int(written.sum()) // self.block
        allowed = 1 + int(_FLIPPED_BLOCK_SHARE * blocks)
        return f"{flipped} of {blocks} blocks are rounded differently; {allowed} may be" if flipped > allowed else None


@dataclass(frozen=True)
class RoundedRows(Rounded):
    """`Rounded` for the rows of a cache, which may be packed or FP16."""

    rounding: Rounding

    def disagreement(self, got: Tensor, want: Tensor) -> str | None:
        return super().disagreement(values_of(got, self.rounding), values_of(want, self.rounding))


EXACT = Exact()

# A sum of 20,480 FP32 terms, taken in any order, is off by about sqrt(20480) · 2⁻²⁴ / 3 = 3e-6.
FP32 = Close(1e-5)

# One rounding to FP16 costs at most 2⁻¹¹ = 5e-4. A path has up to four: a scale, a weight, a probability, the result.
FP16 = Close(2e-3)

# A block of 32 normal values peaks near 2.4 deviations, so 127 steps cost 2.4 / 127 / sqrt(12) = 5e-3. SwiGLU's
# product of two such sums doubles that, and a short row may double it again.
INT8 = Close(2e-2)

_E4M3_STEP = 1 / 8
_E2M1_STEP = 3 / 8  # from 4 to 6 is a third, and a flip of the scale itself adds a little
ROUNDED: dict[Rounding, Rounded] = {
    rounding: RoundedRows(block, _E4M3_STEP if rounding is Rounding.WINDOW else _E2M1_STEP, rounding)
    for rounding, block in ROUNDING_BLOCKS.items()
}


def _differences(wrong: Tensor, got: Tensor, want: Tensor, complaint: str) -> str | None:
    if not wrong.any():
        return None
    first = _index_of_greatest(wrong.to(torch.uint8))
    found, expected = got[tuple(first)].item(), want[tuple(first)].item()
    return f"{int(wrong.sum())} of {wrong.numel()} values {complaint}; {first} is {found:.9g}, not {expected:.9g}"


def _index_of_greatest(values: Tensor) -> list[int]:
    return [int(index) for index in torch.unravel_index(values.argmax().cpu(), values.shape)]
