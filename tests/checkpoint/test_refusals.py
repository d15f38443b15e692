"""A checkpoint that v41 would compute wrongly is refused, with its cause."""

import os
import random
import struct

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.checkpoint.editable import refusal
from tests.checkpoint.gguf_files import Tensor
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.formats import SUPPORTED_TYPES
from v41.errors import InputError

layouts = pytest.mark.parametrize("layout", "AB")
KV_SOURCES, INDEX_SOURCES = "attention.kv_source_layers", "attention.indexer.source_layers"
CANDIDATE_SOURCE = "attention.indexer.candidate_source_layer"
TABLE = "per_layer_token_embd.weight"

# The model has ratios 0 2 2 1 1 1, KV sources 1 and 3, index sources 1, 3 and 4, and candidates from layer 3.
METADATA_CASES = [
    ({"general.architecture": "deepseek4"}, "DeepSeek-V4-Flash, which is another model"),
    ({"general.architecture": "dflash"}, "is a drafter"),
    ({"general.architecture": "llama"}, "its architecture is 'llama'"),
    ({"general.architecture": None}, "its architecture is None"),
    ({"config": "{}"}, "antirez/ds4"),
    ({"engram.encoding": "e4m3"}, "antirez/ds4"),
    ({"engram.head_count": 8, KV_SOURCES: None}, "early llama.cpp ports"),
    ({"engram.key_length": 256}, "early llama.cpp ports"),
    ({KV_SOURCES: None}, "unknown dialect"),
    ({"engram.file": "x.gguf"}, "has both"),
    ({"expert_count": None}, "lacks the key deepseek41.expert_count"),
    ({"expert_count": "many"}, "expert_count is 'many'; v41 needs an integer"),
    ({"attention.sliding_window": 0}, "sliding_window is 0; v41 needs an integer of at least 1"),
    ({"rope.freq_base": float("nan")}, "freq_base is nan; v41 needs a positive number"),
    ({"expert_gating_func": 2}, "expert_gating_func is 2; v41 needs 4 (sqrt-softplus)"),
    ({"expert_scoring_func": "sigmoid"}, "expert_scoring_func is 'sigmoid'"),
    ({"expert_weights_norm": False}, "expert_weights_norm is False"),
    ({"expert_shared_count": 2}, "expert_shared_count is 2"),
    ({"expert_used_count": 9}, "at most the 8 experts"),
    ({"hyper_connection.count": 2}, "hyper_connection.count is 2; v41 needs 4"),
    ({"hash_layer_count": 3}, "hash_layer_count is 3"),
    ({"rope.scaling.type": "linear"}, "rope.scaling.type is 'linear'"),
    ({"rope.dimension_count": 256}, "an even number of at most 128"),
    ({"attention.head_count_kv": 8}, "head_count_kv is 8"),
    ({"attention.value_length": 256}, "value_length is 256; v41 needs 512"),
    ({"attention.output_group_count": 3}, "a divisor of the 8 heads"),
    ({"attention.indexer.key_length": 100}, "a multiple of 32"),
    ({"attention.compress_ratios": [0, 4, 4, 1, 1, 1]}, "layer 1 has 4"),
    ({"attention.compress_ratios": [0, 2, 2]}, "a ratio for each of the 6 layers"),
    ({"attention.compress_ratios": 2}, "an array of int"),
    ({"attention.compress_ratios": [2, 2, 2, 1, 1, 1]}, "a source at or before layer 0"),
    ({"attention.compress_ratios": [0, 2, 1, 1, 1, 1]}, "a source of ratio 1 for layer 2"),
    ({"swiglu_clamp_exp": [10.0] * 5 + [7.0]}, "one positive limit"),
    ({"swiglu_clamp_shexp": [7.0] * 6}, "swiglu_clamp_shexp is [7.0"),
    ({"swiglu_clamp_exp": [0.0] * 6}, "one positive limit"),
    ({KV_SOURCES: [3, 1]}, "in rising order"),
    ({KV_SOURCES: [1, 6]}, "layers from 0 to 5"),
    ({KV_SOURCES: [1, 2, 3]}, "every KV source among them, and layer 2 is not"),
    ({INDEX_SOURCES: [0, 1, 3]}, "layer 0 has ratio 0"),
    ({CANDIDATE_SOURCE: 2}, "one of the index sources [1, 3, 4], or -1"),
    ({CANDIDATE_SOURCE: 1}, "layer 3 re-indexes the rows of layer 3, and the candidates are rows of layer 1"),
    ({"attention.indexer.candidate_top_k_blocks": 4}, "a selection of 32 rows, and these may hold 25"),
    ({"ple.ngram_size": 1}, "ngram_size is 1; v41 needs at least 2"),
    ({"engram.pad_token_id": 512}, "a token id below 512"),
    ({"engram.token_map": [0] * 511}, "512 values, not 511"),
    ({"engram.token_map": [-1] * 512}, "token_map must be from 0 to 511"),
    ({"ple.head_vocab_sizes": [0] * 24}, "head_vocab_sizes must be positive"),
    ({"ple.head_offsets": [0] * 24}, "running sums of deepseek41.ple.head_vocab_sizes"),
    ({"ple.layer_multipliers": [2**62] * 8}, "below 2^63"),
    ({"tokenizer.ggml.model": "llama"}, "tokenizer.ggml.model is 'llama'"),
    ({"tokenizer.ggml.pre": "qwen2"}, "tokenizer.ggml.pre is 'qwen2'"),
    ({"tokenizer.ggml.token_type": [1]}, "a type for each of the 512 tokens"),
    ({"tokenizer.ggml.eos_token_id": 600}, "eos_token_id is 600"),
    ({"general.alignment": 24}, "not a power of two"),
]


@pytest.mark.parametrize(("changes", "cause"), METADATA_CASES, ids=[cause for _, cause in METADATA_CASES])
def test_metadata(editable, changes, cause):
    assert cause in editable("B").set(changes).refusal()


def test_layout_a_is_refused_in_its_own_words(editable):
    assert "deepseek41.kv_source_layer_ids is [3, 1]" in editable("A").set({"kv_source_layer_ids": [3, 1]}).refusal()
    assert "without a folder" in editable("A").set({"engram.file": "sub/table.gguf"}).refusal()


def test_layout_a_hash_constants(editable):
    model = editable("A")
    model.tensor("engram_offsets.weight").data = np.arange(24).tobytes()
    assert "from the start of each layer's table" in model.refusal()
    model = editable("A")
    model.tensor("engram_token_map.weight").type = Type.F32
    assert "is F32; v41 needs I32 or I64" in model.refusal()


def test_no_candidate_source_needs_no_candidate_sizes(editable):
    changes = {CANDIDATE_SOURCE: -1, "attention.indexer.candidate_top_k_blocks": 0}
    assert editable("B").set(changes).open().geometry.candidate_source_layer is None


@pytest.mark.parametrize("type", SUPPORTED_TYPES, ids=lambda type: type.name)
def test_a_supported_type_is_accepted_for_every_matrix(editable, type):
    model = editable("A")
    for shard in model.shards:
        for tensor in shard.tensors.values():
            if len(tensor.shape) > 1 and tensor.data is None:
                tensor.type = type
    assert {tensor.type for tensor in model.open().tensors.values() if len(tensor.shape) > 1} == {type}


@pytest.mark.parametrize(
    ("name", "type"), [("blk.2.ffn_down_exps.weight", Type.MXFP4), ("output.weight", Type.Q4_K), (TABLE, Type.Q4_0)]
)
def test_another_type(editable, name, type):
    model = editable("B")
    model.tensor(name).type = type
    message = model.refusal()
    assert f"this build uses {type.name} ({name} in" in message
    assert "v41 reads IQ1_S, IQ1_M, IQ2_XXS" in message


def test_a_type_that_gguf_has_no_name_for(editable):
    model = editable("B")
    path = model.write() / model.engram.name
    entry = struct.pack("<2Q", *model.tensor(TABLE).shape[::-1])
    path.write_bytes(path.read_bytes().replace(entry + struct.pack("<I", Type.IQ4_NL), entry + struct.pack("<I", 43)))
    assert "has the type MXFP8 (id 43)" in refusal(model.folder)


def test_gate_and_up_of_differing_types(editable):
    model = editable("B")
    model.tensor("blk.0.ffn_up_exps.weight").type = Type.IQ2_S
    assert "ffn_gate_exps.weight is IQ1_M and blk.0.ffn_up_exps.weight is IQ2_S" in model.refusal()


@pytest.mark.parametrize(("layout", "name"), [("A", "blk.1.engram_k.weight"), ("B", "blk.4.indexer.proj.weight")])
def test_a_missing_tensor(editable, layout, name):
    model = editable(layout)
    del model.holder(name)[name]
    assert f"lacks {name}" in model.refusal()


@layouts
def test_an_extra_tensor(editable, layout):
    model = editable(layout)
    model.shards[2].tensors["blk.3.attn_compressor_gate.weight"] = Tensor(Type.BF16, (512, 256))
    assert "no place for blk.3.attn_compressor_gate.weight" in model.refusal()


@layouts
def test_a_misshapen_tensor(editable, layout):
    model = editable(layout)
    model.tensor("blk.0.attn_kv.weight").shape = (256, 512)
    assert "has the shape [256, 512], and the model's metadata calls for [512, 256]" in model.refusal()


def test_shards_of_different_builds(editable):
    model = editable("B")
    model.shards[2].metadata["split.tensors.count"] += 1
    assert "is not shard 3 of the build" in model.refusal()

    model = editable("B")
    model.shards[1].name, model.shards[2].name = model.shards[2].name, model.shards[1].name
    assert "its split.no is 2, not 1" in model.refusal()

    model = editable("B")
    model.shards[3].tensors["output.weight"] = model.tensor("output.weight")
    assert "output.weight is in both" in model.refusal()

    model = editable("B")
    del model.holder("blk.0.exp_probs_b_vl.bias")["blk.0.exp_probs_b_vl.bias"]
    assert "are they of one build?" in model.refusal()


def test_the_preview_build(editable):
    model = editable("A")
    model.engram.metadata["general.architecture"] = "engram"
    assert "Engram table of ISTA's preview build" in model.refusal()

    model = editable("A").set({"engram.file": None})
    model.shards[0].name = "model-2.00bpw-00001-of-00004.gguf"
    assert "from ISTA's preview build" in refusal(model.write() / model.shards[0].name)


def test_an_engram_file_of_another_model(editable):
    model = editable("A")
    model.engram.metadata["deepseek41.engram.source"] = "abc123"
    assert "made from the model revision abc123" in model.refusal()

    model = editable("A")
    model.engram = editable("B").engram
    model.tensor(TABLE).shape = (1000, 64)
    assert f"{TABLE} in {model.folder / model.engram.name} has the shape [1000, 64]" in model.refusal()

    model = editable("A")
    model.engram.tensors["blk.5.engram_embd.weight"] = model.engram.tensors.pop("blk.2.engram_embd.weight")
    assert "is not this model's Engram file" in model.refusal()

    model = editable("A")
    model.tensor("blk.2.engram_embd.weight").type = Type.Q8_0
    assert "one type for all Engram tables" in model.refusal()


@layouts
@pytest.mark.parametrize("pattern", ["*-00001-*", "*-00003-*", "*Engram*"])
@pytest.mark.parametrize("length", [0, 100, -64])
def test_a_truncated_file(editable, layout, pattern, length):
    folder = editable(layout).write()
    (path,) = folder.glob(pattern)
    os.truncate(path, length % path.stat().st_size)
    assert f"{path} is truncated" in refusal(folder)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs", "is not a GGUF file"),
        (b"GGUF" + struct.pack("<I", 2), "has GGUF version 2"),
        (b"GGUF" + struct.pack(">I", 3), "little-endian version 3"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**60), "its header claims"),
        (b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 8, 2**50), "its header claims"),
        (b"GGUF" + struct.pack("<IQQQcI", 3, 0, 1, 1, b"k", 77), "a value of type 77"),
        (b"GGUF" + struct.pack("<IQQQc", 3, 0, 1, 1, b"\xff"), "not UTF-8"),
        (b"GGUF" + struct.pack("<IQQQcI", 3, 1, 0, 1, b"t", 9), "has 9 dimensions"),
        (b"GGUF" + struct.pack("<IQQQcIQIQ", 3, 1, 0, 1, b"t", 1, 33, Type.Q8_0, 0), "not whole Q8_0 blocks"),
    ],
)
def test_a_file_that_is_not_sound_gguf(tmp_path, content, cause):
    (tmp_path / "model.gguf").write_bytes(content)
    assert cause in refusal(tmp_path)


@layouts
def test_damage_to_a_header_never_gives_a_traceback(editable, layout):
    folder = editable(layout).write()
    rng = random.Random(0)
    refused = 0
    for _ in range(150):
        with rng.choice(sorted(folder.iterdir())).open("r+b", buffering=0) as file:
            place = rng.randrange(2500)
            original = os.pread(file.fileno(), 1, place)
            os.pwrite(file.fileno(), rng.randbytes(1), place)
            try:
                open_checkpoint(folder)
            except InputError:
                refused += 1
            os.pwrite(file.fileno(), original, place)
    assert refused > 50
