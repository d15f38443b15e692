import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType, dequantize

from tests.checkpoint.gguf_files import read_gguf
from v41.checkpoint import reader as reader_module
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.formats import SUPPORTED_TYPES
from v41.checkpoint.reader import RankReader
from v41.checkpoint.slices import check_world_size, rank_slices, share
from v41.checkpoint.synth import RELEASE, TINY, write_checkpoint
from v41.errors import FaultError, InputError

EXPERTS = "blk.1.ffn_down_exps.weight"


def whole_tensors(folder):
    return {name: tensor for path in folder.glob("*-of-*.gguf") for name, tensor in read_gguf(path)[1].items()}


def expected_slice(whole, part):
    values = whole if whole.ndim == 1 else whole[..., part.rows.start : part.rows.stop, :]
    return values[..., part.columns.start : part.columns.stop]


@pytest.fixture(scope="module")
def checkpoint(synth_dir):
    return open_checkpoint(synth_dir)


@pytest.fixture(scope="module")
def tiny_floats(tiny_layout_b):
    return {name: tensor.floats() for name, tensor in whole_tensors(tiny_layout_b).items()}


@pytest.mark.parametrize(("layout", "rank", "world_size"), [("A", 0, 1), ("A", 1, 4), ("B", 1, 2), ("B", 3, 4)])
def test_slices_equal_those_of_the_whole_tensors(tiny_dir, tiny_layout_b, tiny_floats, layout, rank, world_size):
    checkpoint = open_checkpoint(tiny_dir if layout == "A" else tiny_layout_b)
    with RankReader(checkpoint, rank, world_size) as reader:
        for name, part in reader.slices.items():
            expected = expected_slice(tiny_floats[name], part)
            np.testing.assert_array_equal(reader.floats(name), expected, err_msg=name, strict=True)


@pytest.mark.parametrize("type", SUPPORTED_TYPES, ids=lambda type: type.name)
def test_blocks_of_any_type_cover_a_column_slice(tmp_path, monkeypatch, type):
    monkeypatch.setattr(reader_module, "_PIECE_BYTES", 1000)
    name = "blk.1.engram_kv.weight"
    checkpoint = open_checkpoint(write_checkpoint(tmp_path, TINY, types={name: type}))
    tensor = checkpoint.tensors[name]
    stored = np.fromfile(tensor.path, np.uint8, tensor.nbytes, offset=tensor.offset)
    parts = []
    for rank in range(4):
        with RankReader(checkpoint, rank, 4) as reader:
            blocks = reader.matrix(name)
        assert blocks.type == type
        assert blocks.data.flags.writeable and blocks.data.nbytes == reader.slices[name].nbytes
        parts.append(dequantize(blocks.data, type)[:, blocks.first_column : blocks.first_column + blocks.columns])
    np.testing.assert_array_equal(np.hstack(parts), dequantize(stored, type).reshape(tensor.shape))


def test_experts_are_the_raw_rows_of_each(checkpoint):
    whole = read_gguf(checkpoint.tensors[EXPERTS].path)[1][EXPERTS]
    stored = np.frombuffer(whole.data, np.uint8).reshape(TINY.experts, TINY.hidden_size, -1)
    with RankReader(checkpoint, 2, 4) as reader:
        np.testing.assert_array_equal(reader.experts(EXPERTS, range(3, 7)).data, stored[3:7, 128:192])
        with pytest.raises(ValueError, match="has 8 experts"):
            reader.experts(EXPERTS, range(7, 9))
        with pytest.raises(ValueError, match="not a matrix"):
            reader.matrix(EXPERTS)
        with pytest.raises(ValueError, match="not a stack"):
            reader.experts("output.weight", range(1))


def test_layout_a_gives_the_engram_gate_as_a_matrix_too(synth_layouts):
    gates = []
    for folder in synth_layouts.values():
        with RankReader(open_checkpoint(folder), 0, 1) as reader:
            gates.append(reader.matrix("blk.1.engram_gate.weight"))
    assert [gate.type for gate in gates] == [GGMLQuantizationType.F32] * 2
    np.testing.assert_array_equal(gates[0].data, gates[1].data)


def test_a_rank_reads_and_drops_only_its_own_rows(checkpoint, monkeypatch):
    read, dropped = [], []
    preadv = os.preadv

    def partial_read(descriptor, buffers, offset):
        count = preadv(descriptor, [buffers[0][:1000]], offset)
        read.extend(range(offset, offset + count))
        return count

    def record_advice(descriptor, offset, length, advice):
        if advice == os.POSIX_FADV_DONTNEED:
            dropped.extend(range(offset, offset + length))

    monkeypatch.setattr(os, "preadv", partial_read)
    monkeypatch.setattr(os, "posix_fadvise", record_advice)
    tensor = checkpoint.tensors[EXPERTS]
    own = (tensor.offset + np.arange(tensor.nbytes)).reshape(TINY.experts, 4, -1)[:, 1].ravel().tolist()
    with RankReader(checkpoint, 1, 4) as reader:
        data = reader.experts(EXPERTS, range(TINY.experts)).data
        assert read == dropped == own
        np.testing.assert_array_equal(data.ravel(), np.fromfile(tensor.path, np.uint8)[own])
        reader.matrix("blk.1.attn_kv.weight")
        reader.matrix("blk.1.attn_output_b.weight")
        assert dropped == own, "the other ranks still need these"

    dropped.clear()
    with RankReader(checkpoint, 1, 4, down_rows=False) as reader:
        for layer in (0, 0, 1):
            reader.experts(f"blk.{layer}.ffn_down_exps.weight", range(2))
    earlier = checkpoint.tensors["blk.0.ffn_down_exps.weight"]
    assert dropped == list(range(earlier.offset, earlier.offset + earlier.nbytes))


def test_a_file_cut_short_after_opening_is_a_fault(synth_dir, tmp_path):
    checkpoint = open_checkpoint(shutil.copytree(synth_dir, tmp_path / "model"))
    tensor = checkpoint.tensors[EXPERTS]
    os.truncate(tensor.path, tensor.offset + tensor.nbytes - 1)
    with RankReader(checkpoint, 0, 1) as reader, pytest.raises(FaultError, match=f"{EXPERTS}.*cut short"):
        reader.floats(EXPERTS)


def test_leaving_closes_the_files(checkpoint):
    before = len(os.listdir("/proc/self/fd"))
    with RankReader(checkpoint, 0, 1) as reader:
        reader.floats("output_norm.weight")
        assert len(os.listdir("/proc/self/fd")) > before
    assert len(os.listdir("/proc/self/fd")) == before


def test_shares_are_equal_but_for_the_last():
    assert [share(10, rank, 4) for rank in range(4)] == [range(3), range(3, 6), range(6, 9), range(9, 10)]
    assert [len(share(5, rank, 4)) for rank in range(4)] == [2, 2, 1, 0]


def test_ragged_vocabulary_and_hash_columns_are_shared_out(tmp_path):
    geometry = replace(TINY, vocab_size=509, engram_max_ngram=3, engram_heads=7, engram_head_dim=128)
    checkpoint = open_checkpoint(write_checkpoint(tmp_path, geometry, engram_buckets=2))
    ranks = [rank_slices(checkpoint, rank, 4) for rank in range(4)]
    assert [len(slices["output.weight"].rows) for slices in ranks] == [128, 128, 128, 125]
    assert [slices["blk.1.engram_kv.weight"].columns.stop for slices in ranks] == [512, 1024, 1536, 1792]


@pytest.mark.parametrize(
    ("geometry", "world_size", "cause", "sizes"),
    [
        (RELEASE, 3, "3 does not divide the 64 attention heads", "1, 2, 4, 8"),
        (RELEASE, 16, "16 does not divide the 8 output groups", "1, 2, 4, 8"),
        (RELEASE, 0, "at least one", "1, 2, 4, 8"),
        (replace(TINY, expert_width=258), 4, "258 rows of an expert's gate", "1, 2"),
        (replace(TINY, hidden_size=258), 4, "258 rows of an expert's down", "1, 2"),
        (replace(TINY, engram_heads=2), 4, "none of the 6 Engram hash columns", "1, 2"),
    ],
)
def test_a_world_size_that_does_not_fit_is_refused(geometry, world_size, cause, sizes):
    with pytest.raises(InputError, match=f"{cause}.*work: {sizes}$"):
        check_world_size(geometry, world_size)
