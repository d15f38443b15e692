"""The plan measures a few passes. The workspace that it finds must hold every other."""

import pytest

from v41.comm.group import LoopbackGroup
from v41.engine.plan.footprint import META, DryRank
from v41.model.step import skipping_pass
from v41.settings.switches import Switches

COUNTS = (1, 6, 7, 25, 128, 129, 130, 513, 1023, 1024, 2048, 2049, 2054)


@pytest.mark.parametrize(
    ("world_size", "length", "chunk", "switches"),
    [
        (4, 700, 256, {"kv_hot_positions": 256}),  # a chunk that outgrows its window ring only at depth
        (1, 1 << 19, 4099, {"index_tile_mb": 1}),
        (2, 40_001, 2054, {"index_tile_mb": 4096, "packed_kv": False, "down_rows": False}),
        (4, 9000, 4099, {"hc_window": 0}),
    ],
    ids=str,
)
def test_no_depth_or_size_needs_more_than_the_plan_has(synth, world_size, length, chunk, switches):
    group = LoopbackGroup(META, world_size - 1, world_size)
    rank = DryRank(synth, None, group, length, Switches(**switches), kernels=True)
    footprint = rank.footprint(chunk, {})
    assert max(map(rank.round_bytes, range(1, 6))) <= footprint.decode_bytes
    for count in (*(count for count in COUNTS if count < chunk), chunk):
        for stop in (count, max(count, length // 31), length):
            positions = range(stop - count, stop)
            replay = skipping_pass(synth.geometry, positions, logits_from=stop + 121, rows_from=stop)
            assert max(rank.chunk_bytes(positions), rank.chunk_bytes(positions, replay)) <= footprint.workspace_for(
                count
            )
