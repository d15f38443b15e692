"""A target prepares a folder and returns a case: a function that writes one damaged input and returns its reader."""

import json
import re
import struct
import tarfile
import zlib
from dataclasses import replace
from functools import partial

import numpy as np
from gguf import GGMLQuantizationType

from tests.checkpoint.editable import File
from tests.checkpoint.gguf_files import read_gguf, write_gguf
from tests.data_files import TINY_DIR
from tests.fuzz.mutations import EDGES, damaged, other_json, other_value
from v41.checkpoint.drafter.discovery import find_drafter
from v41.checkpoint.drafter.files import open_drafter
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.synth import TINY, write_checkpoint
from v41.checkpoint.verify import verify_checkpoint
from v41.errors import InputError
from v41.memory.experts.profile import load_profile, save_profile
from v41.memory.experts.trace import MAGIC, VERSION, Round, read_trace
from v41.settings.choices import gather

_HEADER_BYTES = 1 << 20
_NAME = re.compile(rb"GGUF|(?:deepseek41|dflash|general|split|tokenizer|blk|engram_|per_layer)[a-z0-9_.]+")
_CONFIG = """\
version: 1
model: ~/my models
max-model-len: 512K
cache_ram: 4 GiB
offload: 40%
api_key: "0123"
vllm_args: [--root-path, /a]
switches:
  VLLM_V41_CUDA_GRAPHS: off
"""
_YAML_WORDS = ["&a ", "*a", "<<: ", "!!python/name:os.sep ", "? ", "|\n", "---\n", "%YAML 9.9\n", '"\\ud800"', "~x/"]
_YAML_WORDS += ["[" * 2000, "9" * 5000, "\t", "\u2028", "{", ": ", "- ", "1e999", "²"]


def _verify(folder):
    if problems := verify_checkpoint(folder, find_drafter(folder), "new").problems:
        raise InputError(problems)


def _gguf_files(folder):
    """The GGUF files of both layouts. First shards and drafters have the most to parse, so they come three times."""
    for layout in "AB":
        write_checkpoint(folder / layout, TINY, layout=layout, drafter=True)
    paths = sorted(folder.glob("*/*.gguf"))
    return paths + [path for path in paths if "-00001-" in path.name or "dspark" in path.name] * 3


def _read_then_restore(path):
    original = path.rename(path.with_suffix(".original"))

    def read():
        try:
            _verify(path.parent)
        finally:
            original.replace(path)

    return read


def gguf_bytes(folder):
    paths = _gguf_files(folder)
    heads = {path: path.read_bytes()[:_HEADER_BYTES] for path in paths}
    places = {path: [name.end() for name in _NAME.finditer(head)] for path, head in heads.items()}

    def case(random):
        path = random.choice(paths)
        size, read = path.stat().st_size, _read_then_restore(path)
        with path.open("wb") as file:
            file.write(damaged(heads[path], random, places[path]))
            if random.random() < 0.9:
                file.truncate(size)
        return read

    return case


def gguf_values(folder):
    paths = _gguf_files(folder)
    files = {path: File(path.name, *read_gguf(path)) for path in set(paths)}
    for name, tensor in (item for file in files.values() for item in file.tensors.items()):
        tensor.data = tensor.data if name.startswith("engram_") else None

    def case(random):
        path = random.choice(paths)
        file = files[path].copy()
        if file.tensors and random.random() < 0.25:
            name = random.choice(sorted(file.tensors))
            shape = random.choice([(0,), (256, 0), (1, 1, 256), file.tensors[name].shape])
            file.tensors[name] = replace(
                file.tensors[name], shape=shape, type=random.choice(list(GGMLQuantizationType))
            )
            file.tensors[name].data = None
        else:
            key = random.choice([*sorted(file.metadata), "general.alignment"])
            file.metadata[key] = other_value(file.metadata.get(key), random)
        read = _read_then_restore(path)
        try:
            write_gguf(path, file.metadata, file.tensors)
        except (struct.error, ValueError, OverflowError, TypeError):  # no GGUF holds that: what is written will do
            path.touch()
        return read

    return case


def official_drafter(folder):
    with tarfile.open(TINY_DIR / "dspark.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    model = open_checkpoint(TINY_DIR)
    originals = {path: path.read_bytes() for path in sorted((folder / "dspark").iterdir())}

    def case(random):
        for path, original in originals.items():
            path.write_bytes(original)
        path, original = random.choice(list(originals.items()))
        if path.suffix == ".json":
            path.write_text(json.dumps(other_json(json.loads(original), random)))
        else:
            path.write_bytes(_with_header(original, lambda header: other_json(header, random)))
        return partial(open_drafter, path.parent, model.geometry, model.vocabulary)

    return case


def _with_header(safetensors, change):
    data_start = 8 + int.from_bytes(safetensors[:8], "little")
    text = json.dumps(change(json.loads(safetensors[8:data_start]))).encode()
    return len(text).to_bytes(8, "little") + text + safetensors[data_start:]


def config(folder):
    def case(random):
        text = _CONFIG
        for _ in range(random.randint(0, 2)):
            at = random.choice([mark.end() for mark in re.finditer(r": |\n", text)])
            text = text[:at] + random.choice(_YAML_WORDS) + text[at + random.choice([0, 0, 4]) :]
        data = text.encode(random.choice(["utf-8", "utf-8", "utf-16", "utf-32"]))
        (folder / "config").write_bytes(damaged(data, random) if random.random() < 0.4 else data)
        return partial(gather, {}, folder / "config")

    return case


def profile(folder):
    path = folder / "profile"
    save_profile(path, np.arange(6).reshape(2, 3))
    original = path.read_bytes()

    def changed(header, random):
        if random.random() < 0.7:
            return other_json(header, random)
        dtype, width = random.choice([("BF16", 2), ("F8_E4M3", 1), ("F64", 8), ("BOOL", 1), ("F32", 4)])
        shape = random.choice([[24 // width], [2, 12 // width], [1] * 70 + [24 // width]])
        return header | {"scores": header["scores"] | {"dtype": dtype, "shape": shape}}

    def case(random):
        rewritten = _with_header(original, partial(changed, random=random))
        path.write_bytes(random.choice([rewritten] * 3 + [damaged(original, random), original]))
        return partial(load_profile, path, 2, 3)

    return case


def trace(folder):
    """Damaged routing traces. Their checksums are right, or nothing behind them would be reached."""

    def record(kind, payload):
        head = struct.pack("<III", kind, len(payload), zlib.crc32(payload))
        return head + struct.pack("<I", zlib.crc32(head)) + payload

    def read():
        found = read_trace(folder / "trace")
        assert found.experts_per_token <= found.experts and found.layers * found.experts < 2**32
        for event in found.events:
            by_layer = event.picks if isinstance(event, Round) else event.tail
            assert len(by_layer) == found.layers and (not isinstance(event, Round) or event.picks.size)
            assert all(
                picks.shape[1] == found.experts_per_token and (picks < found.experts).all() for picks in by_layer
            )

    def case(random):
        shape = [size if random.random() < 0.8 else random.choice(EDGES) % 2**32 for size in (2, 8, 2)]
        records = [(0, struct.pack("<III", *shape)), (1, struct.pack("<4H", 0, 1, 2, 7))]
        records.append((2, struct.pack("<I4H", 9, 1, 0, 3, 4)))
        del records[random.randint(1, 4) :]
        at = random.randrange(len(records))
        kind, payload = records[at]
        records[at] = random.choice([(kind, damaged(payload, random)), (random.randrange(4), payload), (kind, payload)])
        data = MAGIC + struct.pack("<I", VERSION) + b"".join(record(*each) for each in records)
        (folder / "trace").write_bytes(damaged(data, random) if random.random() < 0.2 else data)
        return read

    return case


TARGETS = {target.__name__: target for target in (gguf_bytes, gguf_values, config, profile, trace, official_drafter)}
