import os
import shutil

import numpy as np
import pytest

from v41.checkpoint.files import open_checkpoint
from v41.errors import FaultError
from v41.memory.engram import EngramReader


def test_a_rank_gets_the_bytes_of_its_own_columns(synth):
    tokens, table = [5, 9, 5, 9, 5, 9, 5], synth.engram_table
    reader = EngramReader(synth.engram_hash, table, range(3, 6))
    blocks = reader.read(tokens, 1, 7)
    reader.close()
    file = np.fromfile(table.path, dtype=np.uint8)
    offsets = table.byte_offsets(synth.engram_hash.rows(tokens, 1, 7)[:, :, 3:6]).transpose(1, 0, 2)
    assert np.array_equal(blocks, file[offsets[..., None] + np.arange(table.row_bytes)].reshape(2, 6, -1))


def test_a_table_cut_short_while_serving_is_a_fault(synth_dir, tmp_path):
    checkpoint = open_checkpoint(shutil.copytree(synth_dir, tmp_path / "model"))
    reader = EngramReader(checkpoint.engram_hash, checkpoint.engram_table, range(12))
    os.truncate(checkpoint.engram_table.path, checkpoint.engram_table.offset)
    with pytest.raises(FaultError, match="cut short"):
        reader.read([1, 2, 3], 0, 3)
    reader.close()
