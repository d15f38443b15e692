"""Headers of the release's size over sparse files, from its published list of tensors and its configuration."""

import csv
import json
from functools import cache

import numpy as np
from gguf import GGMLQuantizationType, TokenType

from tests.checkpoint.gguf_files import Tensor, write_gguf, write_shards
from tests.data_files import RELEASE_DIR, official_tokenizer_file

BUILD = "DeepSeek-V4.1-Flash-1017-GSQ-RCO-IQ2_XXS"
ENGRAM_FILE = "DeepSeek-V4.1-Flash-Engram-IQ4_NL.gguf"
SHARD_COLUMNS = {"A": "shard_of_4", "B": "shard_of_6"}
USER_DEFINED_IDS = {128821, 128822, 128825, 128840, 128841}

COMMON = {
    "block_count": 40,
    "context_length": 1048576,
    "embedding_length": 5120,
    "attention.head_count": 64,
    "attention.head_count_kv": 1,
    "attention.key_length": 512,
    "attention.value_length": 512,
    "attention.q_lora_rank": 1280,
    "attention.output_group_count": 8,
    "attention.output_lora_rank": 1024,
    "attention.sliding_window": 128,
    "attention.layer_norm_rms_epsilon": 1e-20,
    "attention.compress_ratios": [0] * 2 + [2] * 18 + [1] * 20 + [0] * 3,
    "attention.compress_rope_freq_base": 160000.0,
    "rope.freq_base": 10000.0,
    "rope.dimension_count": 64,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 16.0,
    "rope.scaling.original_context_length": 65536,
    "rope.scaling.yarn_beta_fast": 32.0,
    "rope.scaling.yarn_beta_slow": 1.0,
    "attention.indexer.head_count": 32,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 512,
    "expert_count": 384,
    "expert_used_count": 6,
    "expert_shared_count": 1,
    "expert_feed_forward_length": 2304,
    "expert_gating_func": 4,
    "expert_weights_scale": 1.5,
    "expert_weights_norm": True,
    "swiglu_clamp_exp": [10.0] * 40,
    "swiglu_clamp_shexp": [10.0] * 40,
    "hyper_connection.count": 4,
    "hyper_connection.sinkhorn_iterations": 20,
    "hyper_connection.epsilon": 1e-6,
    "hash_layer_count": 0,
}
# Layout A's key, layout B's key, the value.
RENAMED = [
    ("kv_source_layer_ids", "attention.kv_source_layers", [2, 8, 14, 20]),
    ("index_source_layer_ids", "attention.indexer.source_layers", [2, 8, 14, 20, 24, 28, 32, 36]),
    ("attention.candidate_source_layer_id", "attention.indexer.candidate_source_layer", 20),
    ("attention.candidate_topk_blocks", "attention.indexer.candidate_top_k_blocks", 2048),
    ("attention.candidate_block_size", "attention.indexer.candidate_block_size", 8),
    ("engram.layer_ids", "ple.layers", [1, 14]),
    ("engram_max_ngram_size", "ple.ngram_size", 4),
    ("engram_n_heads", "ple.heads_per_ngram", 8),
    ("engram_head_dim", "embedding_length_per_layer_input", 256),
    ("engram_pad_token_id", "engram.pad_token_id", 2),
]


def release_rows(layout):
    """The layout's rows of the tensor list, each with its `shard`."""
    with (RELEASE_DIR / "tensors.tsv").open() as file:
        rows = [row | {"shard": row[SHARD_COLUMNS[layout]]} for row in csv.DictReader(file, delimiter="\t")]
    return [row for row in rows if row["shard"] != "-"]


def release_token_map():
    return np.fromfile(RELEASE_DIR / "engram-token-map.i32", "<i4")


def write_release(folder, layout):
    files = {}
    for row in release_rows(layout):
        files.setdefault(row["shard"], {})[row["name"]] = _tensor(row)
    constants = json.loads((RELEASE_DIR / "engram-hash.json").read_text())
    primes, multipliers, offsets = (
        np.array(constants[name], np.int64) for name in ("primes", "multipliers", "offsets_within_layer")
    )
    token_map = release_token_map()

    keys = COMMON | {(a if layout == "A" else b): value for a, b, value in RENAMED}
    if layout == "A":
        keys["engram.file"] = ENGRAM_FILE
        stored = {"token_map": token_map, "primes": primes, "offsets": offsets, "multipliers": multipliers}
        for name, values in stored.items():
            files["1"][f"engram_{name}.weight"].data = values.tobytes()
        write_gguf(folder / ENGRAM_FILE, {"general.architecture": "deepseek41-engram"}, files["engram"])
        shards, count, tensor_count = [files[number] for number in "1234"], 4, 1008
    else:
        offsets[1] += primes[0].sum()
        keys["engram.token_map"] = token_map.tolist()
        keys["ple.head_vocab_sizes"] = primes.ravel().tolist()
        keys["ple.head_offsets"] = offsets.ravel().tolist()
        keys["ple.layer_multipliers"] = multipliers.ravel().tolist()
        write_gguf(folder / ENGRAM_FILE, {"split.no": 5, "split.count": 6, "split.tensors.count": 1043}, files["6"])
        shards, count, tensor_count = [{}, *(files[number] for number in "2345")], 6, 1043

    metadata = {"general.architecture": "deepseek41"} | {f"deepseek41.{key}": value for key, value in keys.items()}
    return write_shards(folder, BUILD, metadata | tokenizer_keys(), shards, count, tensor_count)


def write_release_drafter(folder):
    with (RELEASE_DIR / "drafter-gguf-tensors.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    tensors = {row["name"]: _tensor(row) for row in rows}
    keys = COMMON | {"block_count": 3, "expert_count": 128, "expert_used_count": 3, "block_size": 5}
    keys |= {"target_layers": [37, 38, 39], "hyper_connection.single_pass": True}
    metadata = {"general.architecture": "dflash", "tokenizer.ggml.mask_token_id": 128799}
    metadata |= {f"dflash.{key}": value for key, value in keys.items()}
    write_gguf(folder / "dspark-DeepSeek-V4.1-Flash-1017-Q8_0.gguf", metadata, tensors)


def _tensor(row):
    return Tensor(GGMLQuantizationType[row["type"]], tuple(map(int, row["shape"].split(",")))[::-1])


@cache
def tokenizer_keys():
    official = json.loads(official_tokenizer_file().read_text())
    added = {token["id"]: token["content"] for token in official["added_tokens"]}
    tokens = {token_id: token for token, token_id in official["model"]["vocab"].items()} | added

    def token_type(token_id):
        if token_id in USER_DEFINED_IDS:
            return TokenType.USER_DEFINED
        return TokenType.CONTROL if token_id in added else TokenType.NORMAL

    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "joyai-llm",
        "tokenizer.ggml.tokens": [tokens[token_id] for token_id in range(len(tokens))],
        "tokenizer.ggml.token_type": [token_type(token_id) for token_id in range(len(tokens))],
        "tokenizer.ggml.merges": official["model"]["merges"],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.ggml.padding_token_id": 1,
    }
