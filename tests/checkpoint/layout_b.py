"""Completes the conformance checkpoint's layout B, of which only the first shard and the Engram file are supplied."""

import shutil

import numpy as np
from gguf import GGMLQuantizationType

from tests.checkpoint.gguf_files import Tensor, read_gguf, write_gguf

WEIGHT_SHARDS = range(1, 5)


def complete_layout_b(tiny_dir, folder, image_biases=None):
    for path in (tiny_dir / "layout-b").glob("*.gguf"):
        shutil.copyfile(path, folder / path.name)
    (first,) = folder.glob("*-00001-of-00006.gguf")
    metadata, _ = read_gguf(first)
    stored = {}
    for path in tiny_dir.glob("*-of-00004.gguf"):
        stored |= read_gguf(path)[1]

    tensors = layout_b_tensors(stored)
    for layer, bias in enumerate(() if image_biases is None else image_biases):
        tensors[f"blk.{layer}.exp_probs_b_vl.bias"] = Tensor(GGMLQuantizationType.F32, bias.shape, bias.tobytes())
    tensors = sorted(tensors.items())
    split = {key: metadata[key] for key in ("split.count", "split.tensors.count")}
    for place, index in enumerate(WEIGHT_SHARDS):
        path = first.with_name(first.name.replace("-00001-", f"-{index + 1:05d}-"))
        write_gguf(path, {"split.no": index} | split, dict(tensors[place :: len(WEIGHT_SHARDS)]))
    return folder


def layout_b_tensors(stored):
    tensors = {}
    for name, tensor in stored.items():
        if name.startswith("engram_") or name.endswith("engram_k.weight"):
            continue
        if name.endswith("engram_q.weight"):
            product = tensor.floats() * stored[name.replace("engram_q", "engram_k")].floats()
            name = name.replace("engram_q", "engram_gate")
            tensor = Tensor(GGMLQuantizationType.F32, tensor.shape, product.tobytes())
        elif name.endswith("attn_output_a.weight"):
            groups, rank, columns = tensor.shape
            tensor = Tensor(tensor.type, (groups * rank, columns), tensor.data)
        elif name.endswith("exp_probs_b.bias"):
            # NaN shows up in the logits if a loader takes the image tokens' bias for the text's.
            poison = np.full(tensor.shape, np.nan, np.float32).tobytes()
            tensors[name.replace("exp_probs_b", "exp_probs_b_vl")] = Tensor(tensor.type, tensor.shape, poison)
        tensors[name.replace("engram_wkv", "engram_kv")] = tensor
    return tensors
