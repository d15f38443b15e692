import json
from collections.abc import Sequence

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.checkpoint.gguf_files import read_gguf
from tests.checkpoint.release import release_token_map
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.synth import RELEASE
from v41.checkpoint.synth.hashing import RELEASE_BUCKETS, make_engram_hash

layouts = pytest.mark.parametrize("layout", "AB")


@pytest.fixture(scope="module")
def engram_hash(synth_dir):
    return open_checkpoint(synth_dir).engram_hash


@layouts
def test_release_rows_match_exactly(releases, tiny_dir, layout):
    golden = json.loads((tiny_dir / "engram-release-hashes.json").read_text())
    # The last token with each compressed id, so that the map has work to do.
    spellings = {compressed: token for token, compressed in enumerate(release_token_map().tolist())}
    layer_starts = np.array([[0], [golden["table_rows"][0]]])
    assert golden["cases"]
    for case in golden["cases"]:
        tokens = [spellings[compressed] for compressed in case["compressed_ids"]]
        rows = releases[layout].engram_hash.rows(tokens, 0, len(tokens))
        assert rows.dtype == np.int64
        np.testing.assert_array_equal(rows, np.array(case["rows"]) + layer_starts)


@layouts
def test_release_rows_lie_without_a_gap(releases, layout):
    table = releases[layout].engram_table
    rows = np.array([[0, 384_006_167], [384_006_168, 768_022_849]])
    np.testing.assert_array_equal(table.byte_offsets(rows), table.offset + 144 * rows)


def test_synth_derives_the_constants_of_the_release(releases):
    published = releases["B"].engram_hash
    derived = make_engram_hash(RELEASE, published.token_map, 2, RELEASE_BUCKETS)
    np.testing.assert_array_equal(derived.primes, published.primes)
    np.testing.assert_array_equal(derived.multipliers, published.multipliers)


@layouts
def test_tiny_rows_match_the_trace_and_find_their_bytes(tiny_dir, tiny_layout_b, layout):
    checkpoint = open_checkpoint(tiny_dir if layout == "A" else tiny_layout_b)
    trace = load_file(tiny_dir / "trace.safetensors")
    tables = read_gguf(tiny_dir / "Tiny-Engram-IQ4_NL.gguf")[1].values()
    first_rows = np.array([[0], [next(iter(tables)).shape[0]]])
    rows = checkpoint.engram_hash.rows(trace["tokens"].tolist(), 0, len(trace["tokens"]))
    np.testing.assert_array_equal(rows, trace["engram_rows"] + first_rows)

    # Layout A has 16 bytes of padding between these two tables.
    table = checkpoint.engram_table
    offsets = table.byte_offsets(np.arange(table.rows))
    found = np.fromfile(table.path, np.uint8)[offsets[:, None] + np.arange(table.row_bytes)]
    assert found.tobytes() == b"".join(tensor.data for tensor in tables)


def test_any_span_equals_that_part_of_the_whole(engram_hash):
    tokens = np.random.default_rng(0).integers(0, 512, 9).tolist()
    whole = engram_hash.rows(tokens, 0, len(tokens))
    for start in range(len(tokens) + 1):
        for stop in range(start, len(tokens) + 1):
            np.testing.assert_array_equal(engram_hash.rows(tokens, start, stop), whole[start:stop], strict=True)


def test_only_the_span_and_its_look_back_are_touched(engram_hash):
    class Endless(Sequence):
        def __len__(self):
            return 10**12

        def __getitem__(self, span):
            assert span.stop - span.start == 5
            return [7, 8, 9, 10, 11]

    rows = engram_hash.rows(Endless(), 10**11, 10**11 + 2)
    np.testing.assert_array_equal(rows, engram_hash.rows([7, 8, 9, 10, 11], 3, 5))


@pytest.mark.parametrize(("tokens", "start", "stop"), [([1, 2], 0, 3), ([1, 2], -1, 1), ([512], 0, 1), ([-1], 0, 1)])
def test_positions_and_tokens_out_of_range_are_errors(engram_hash, tokens, start, stop):
    with pytest.raises(ValueError, match=r"not within|token ids"):
        engram_hash.rows(tokens, start, stop)


def test_rows_outside_the_table_are_errors(synth_dir):
    table = open_checkpoint(synth_dir).engram_table
    for row in (-1, table.rows):
        with pytest.raises(ValueError, match="Engram rows"):
            table.byte_offsets(np.array([row]))
