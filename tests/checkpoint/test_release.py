"""The release's headers map to ranks with every tensor and byte accounted for."""

import pytest

from tests.checkpoint.release import release_rows
from v41.checkpoint.catalog import kind_of
from v41.checkpoint.slices import rank_slices
from v41.checkpoint.synth import RELEASE, plan_checkpoint
from v41.checkpoint.synth.hashing import RELEASE_BUCKETS

layouts = pytest.mark.parametrize("layout", "AB")

# What one rank of four holds of each tensor that is split: rows, columns.
QUARTERS = {
    "token_embd": (32320, 5120),
    "output": (32320, 5120),
    "attn_q_b": (8192, 1280),
    "attn_sinks": (1, 16),
    "attn_output_a": (2048, 4096),
    "attn_output_b": (5120, 2048),
    "engram_kv": (25600, 1536),
    "ffn_gate_exps": (576, 5120),
    "ffn_up_exps": (576, 5120),
    "ffn_down_exps": (1280, 2304),
    "ffn_gate_shexp": (576, 5120),
    "ffn_up_shexp": (576, 5120),
    "ffn_down_shexp": (1280, 2304),
}


def stored_tensors(tensor):
    return [tensor] if tensor.factor is None else [tensor, tensor.factor]


@layouts
def test_geometry_comes_from_the_header(releases, layout):
    checkpoint = releases[layout]
    assert (checkpoint.layout, checkpoint.geometry) == (layout, RELEASE)
    assert (checkpoint.bos_token_id, checkpoint.eos_token_id) == (0, 1)


def test_layouts_have_the_same_names_and_shapes(releases):
    shapes_a, shapes_b = ({name: t.shape for name, t in releases[layout].tensors.items()} for layout in "AB")
    assert shapes_a == shapes_b


@layouts
def test_every_listed_tensor_has_one_use(releases, layout):
    checkpoint = releases[layout]
    listed = {row["name"]: row for row in release_rows(layout)}
    used = [stored for tensor in checkpoint.tensors.values() for stored in stored_tensors(tensor)]
    for tensor in (*used, *checkpoint.image_biases.values()):
        row = listed.pop(tensor.name)
        assert (tensor.type.name, tensor.nbytes) == (row["type"], int(row["bytes"]))
        assert f"-0000{row['shard']}-of-" in tensor.path.name
    assert len(checkpoint.image_biases) == {"A": 0, "B": 40}[layout]
    assert all(name.endswith("exp_probs_b_vl.bias") for name in checkpoint.image_biases)

    table = checkpoint.engram_table
    tables = [listed.pop(name) for name in list(listed) if name.endswith("_embd.weight")]
    assert table.rows * table.row_bytes == sum(int(row["bytes"]) for row in tables) == 110_595_290_400
    constants = {f"engram_{name}.weight" for name in ("token_map", "primes", "offsets", "multipliers")}
    assert listed.keys() == (constants if layout == "A" else set())


@layouts
def test_four_ranks_partition_or_replicate_each_tensor(releases, layout):
    checkpoint = releases[layout]
    ranks = [rank_slices(checkpoint, rank, 4) for rank in range(4)]
    assert all(slices.keys() == checkpoint.tensors.keys() for slices in ranks)
    for name, tensor in checkpoint.tensors.items():
        parts = [slices[name] for slices in ranks]
        height, width = (1, *tensor.shape)[-2:]
        stored_bytes = sum(stored.nbytes for stored in stored_tensors(tensor))
        rows, columns = QUARTERS.get(kind_of(name), (height, width))
        for rank, part in enumerate(parts):
            assert part.rows == (range(height) if rows == height else range(rank * rows, (rank + 1) * rows))
            assert part.columns == (range(width) if columns == width else range(rank * columns, (rank + 1) * columns))
            assert part.stored_columns == part.columns
        copies = 1 if kind_of(name) in QUARTERS else 4
        assert sum(part.nbytes for part in parts) == copies * stored_bytes


@layouts
@pytest.mark.parametrize("world_size", [1, 2, 4, 8])
def test_each_rank_holds_an_equal_share_of_the_experts(releases, layout, world_size):
    for rank in range(world_size):
        slices = rank_slices(releases[layout], rank, world_size)
        held = sum(part.nbytes for name, part in slices.items() if name.endswith("_exps.weight"))
        assert held * world_size == 59_454_259_200 + 49_049_763_840 + 23_569_367_040


@layouts
def test_synth_plans_the_tensors_of_the_release(layout):
    files = plan_checkpoint(RELEASE, layout=layout, engram_buckets=RELEASE_BUCKETS)
    planned = {t.name: (",".join(map(str, t.shape[::-1])), t.type.name) for file in files for t in file.tensors}
    assert planned == {row["name"]: (row["shape"], row["type"]) for row in release_rows(layout)}
