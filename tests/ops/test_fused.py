"""An op that saves launches gives the bits of those that it stands for, wherever a pass is cut."""

from unittest.mock import patch

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tests.shim.launcher import ShimLauncher
from v41.checks.selftest.ops.guards import GuardedWorkspace
from v41.checks.selftest.ops.table.experts import Picks, TileDown, TileUp
from v41.checks.selftest.ops.table.rows import StoreAndNorm
from v41.checks.selftest.ops.table.stream import AdvanceStream
from v41.checks.selftest.ops.tensors import by_path, same_bits
from v41.checks.selftest.ops.tokens import at
from v41.ops.cuda.backend import CudaOps
from v41.ops.operands import ExpertTile, Rounding

CPU = torch.device("cpu")


def on_the_shim(case):
    """The ops, and two equal sets of operands."""
    ops = CudaOps(case.geometry, ShimLauncher(), GuardedWorkspace(CPU))
    return ops, case.operands(case.draw(CPU)), case.operands(case.draw(CPU))


def differing(one, other):
    others = by_path(other)
    return [path for path, tensor in by_path(one).items() if not same_bits(tensor, others[path])]


@pytest.mark.parametrize(("cuts", "multiprocessors"), [((0, 41), 1), ((0, 41), 6), ((0, 1, 7, 12, 41), 80)], ids=str)
def test_advancing_is_updating_and_then_mixing(cuts, multiprocessors):
    """A small card gives a block many steps, and up to six tokens are finished within the launch."""
    ops, fused, apart = on_the_shim(AdvanceStream(tokens=41, width=288, extreme=True))
    with patch.object(ops.launcher, "multiprocessors", multiprocessors):
        for part in map(slice, cuts, cuts[1:]):
            ops.advance_stream(fused["stream"][part], fused["y"][part], fused["mixer"], fused["sublayer"][part])
    ops.update_stream(apart["stream"], apart["y"], apart["sublayer"].coefficients)
    ops.mix_stream(apart["stream"], apart["mixer"], apart["sublayer"])
    assert fused["sublayer"].x.isfinite().all()
    assert differing(fused, apart) == []


def test_a_decode_step_advances_in_one_launch():
    ops, operands, _ = on_the_shim(AdvanceStream(tokens=6, width=288))
    ops.advance_stream(**operands)
    assert ops.launcher.launched.total() == 1


def test_a_norm_is_the_same_beside_a_store():
    ops, fused, apart = on_the_shim(StoreAndNorm(tokens=at(9, 5), rounding=Rounding.LATENT, ratio=2, width=288))
    normed = ops.store_and_norm(**fused)
    assert same_bits(normed, ops.rms_norm(apart.pop("other"), apart.pop("other_norm")))
    ops.store_rows(**apart)
    assert differing(apart, fused) == []


@pytest.mark.parametrize(
    ("tokens", "kernel"),
    [(40, "quantize_rows"), (60, "expert_gemm_large_iq2_xxs"), (120, "expert_gemm_medium_iq2_xxs")],
)
def test_a_tile_of_experts_is_its_experts_one_by_one(tokens, kernel):
    """With dp4a, the whole tile has its activations rounded by a launch of their own, and one expert does not."""
    shape = {"type": Type.IQ2_XXS, "shape": (256, 256), "picks_of": (3, 19), "picks": Picks.SKEWED, "tokens": tokens}
    ops, up, _ = on_the_shim(TileUp(**shape, inexact=True))
    _, down, apart = on_the_shim(TileDown(**shape, inexact=True))

    def each_expert(operands):
        starts, tile = operands["picks"].starts.tolist(), operands["tile"]
        tiles = (ExpertTile(range(each, each + 1), range(starts[each], starts[each + 1])) for each in tile.experts)
        return [each for each in tiles if each.rows]

    hidden = ops.tile_up(**up)
    ops.tile_down(**down)
    assert ops.launcher.launched[kernel] == 2
    assert same_bits(hidden, torch.cat([ops.tile_up(**up | {"tile": tile}) for tile in each_expert(up)]))
    tiles = each_expert(apart)
    for tile, rows in zip(tiles, apart["hidden"].split([len(tile.rows) for tile in tiles]), strict=True):
        ops.tile_down(**apart | {"tile": tile, "hidden": rows})
    assert ops.launcher.launched["quantize_rows"] == 2 * ("medium" not in kernel)
    assert same_bits(down["total"], apart["total"])
