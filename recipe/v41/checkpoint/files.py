"""Opens a checkpoint: finds its files, reads their headers and checks them against one another."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from gguf import Keys

from v41.checkpoint.catalog import image_bias_shapes, model_tensors
from v41.checkpoint.dialects import check_engram_dialect, identify_layout
from v41.checkpoint.discovery import find_engram_file, find_shards, missing_shard
from v41.checkpoint.engram import EngramHash, EngramTable
from v41.checkpoint.engram_headers import HASH_TENSORS, JOINED_TABLE, read_engram_hash, read_engram_table
from v41.checkpoint.geometry import Geometry
from v41.checkpoint.geometry_keys import read_geometry
from v41.checkpoint.header import Header, TensorInfo, join_tensors, read_header
from v41.checkpoint.metadata import Layout, Metadata
from v41.checkpoint.vocabulary import Vocabulary, read_vocabulary
from v41.errors import InputError

__all__ = ["Checkpoint", "TensorInfo", "open_checkpoint"]


@dataclass(frozen=True, eq=False)
class Checkpoint:
    path: Path  # the first shard
    layout: Layout
    geometry: Geometry
    tensors: dict[str, TensorInfo] = field(repr=False)  # what the model uses, under layout B's names
    image_biases: dict[str, TensorInfo] = field(repr=False)
    engram_hash: EngramHash = field(repr=False)
    engram_table: EngramTable
    vocabulary: Vocabulary
    files: tuple[Path, ...]  # the shards, then the Engram file

    @property
    def bos_token_id(self) -> int:
        return self.vocabulary.bos_token_id

    @property
    def eos_token_id(self) -> int:
        return self.vocabulary.eos_token_id


def open_checkpoint(path: Path) -> Checkpoint:
    """Reads the headers of the checkpoint at `path`, a folder or any of its files. No weight is read."""
    shard_paths = find_shards(path)
    if not os.path.exists(shard_paths[0]):
        raise missing_shard(shard_paths[0])
    first = read_header(shard_paths[0])
    metadata = Metadata(first, identify_layout(first))
    geometry = read_geometry(metadata)
    vocabulary = read_vocabulary(metadata)

    shards, engram_header = _read_files(first, shard_paths, metadata)
    stored = join_tensors(shards)
    stored.pop(JOINED_TABLE, None)
    hash_tensors = HASH_TENSORS.values() if metadata.layout == "A" else ()
    weights = {name: tensor for name, tensor in stored.items() if name not in hash_tensors}
    tensors = model_tensors(weights, geometry, metadata.layout)
    _check_tensor_count(metadata, len(stored))
    engram_hash = read_engram_hash(metadata, stored, geometry)
    return Checkpoint(
        path=first.path,
        layout=metadata.layout,
        geometry=geometry,
        tensors=tensors,
        image_biases={name: stored[name] for name in image_bias_shapes(geometry) if name in stored},
        engram_hash=engram_hash,
        engram_table=read_engram_table(engram_header, metadata, geometry, engram_hash),
        vocabulary=vocabulary,
        files=tuple(dict.fromkeys(header.path for header in (*shards, engram_header))),
    )


def _read_files(first: Header, shard_paths: list[Path], metadata: Metadata) -> tuple[list[Header], Header]:
    """The headers of the backbone's shards, and of the file that holds the Engram table."""
    _check_shard_count(first, len(shard_paths))
    shards = [first]
    engram_header = None
    for path in shard_paths[1:]:
        # Layout B counts the Engram file as its last shard, but it is published under another name.
        may_be_engram = metadata.layout == "B" and path == shard_paths[-1]
        if not os.path.exists(path):
            if may_be_engram:
                break
            raise missing_shard(path)
        header = read_header(path)
        if may_be_engram and _is_engram_file(header):
            engram_header = header
        else:
            _check_place(header, len(shards), first)
            shards.append(header)
    for header in shards:
        header.check_extents()

    # llama.cpp's own converter leaves the table among the other tensors.
    for header in shards:
        if JOINED_TABLE in header.tensors:
            return shards, header
    if engram_header is None:
        engram_header = read_header(find_engram_file(first.path, _engram_file_name(metadata)))
    check_engram_dialect(engram_header)
    engram_header.check_extents()
    return shards, engram_header


def _is_engram_file(header: Header) -> bool:
    """Whether this is an Engram file: layout A's has an architecture, as no later shard does; B's has one tensor."""
    return Keys.General.ARCHITECTURE in header.metadata or list(header.tensors) == [JOINED_TABLE]


def _engram_file_name(metadata: Metadata) -> str | None:
    if metadata.layout == "B":
        return None
    name = metadata.text("engram.file")
    if not name or Path(name).name != name or "\0" in name:
        raise metadata.refusal("engram.file", "a file's name without a folder")
    return name


def _check_shard_count(first: Header, named: int) -> None:
    count = first.metadata.get(Keys.Split.LLM_KV_SPLIT_COUNT) or 1  # merging shards leaves 0 here
    if count != named:
        raise InputError(
            f"{first.path} is the first of {count} shards by its header, and of {named} by its name; "
            "shards must keep their published names, which end like -00001-of-00004.gguf"
        )


def _check_place(header: Header, index: int, first: Header) -> None:
    shared_keys = (Keys.Split.LLM_KV_SPLIT_COUNT, Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT)
    expected = {Keys.Split.LLM_KV_SPLIT_NO: index} | {key: first.metadata.get(key) for key in shared_keys}
    for key, value in expected.items():
        if header.metadata.get(key) != value:
            raise InputError(
                f"{header.path} is not shard {index + 1} of the build of {first.path.name}: "
                f"its {key} is {header.metadata.get(key)}, not {value}. Shards of two builds or layouts cannot be mixed"
            )


def _check_tensor_count(metadata: Metadata, backbone_tensors: int) -> None:
    key = Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT
    found = backbone_tensors + (metadata.layout == "B")  # only layout B counts the Engram table
    if key in metadata:
        metadata.expect(key, found, "the number of tensors in these shards; are they of one build?")
