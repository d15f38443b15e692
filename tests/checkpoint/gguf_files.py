"""Reads and writes GGUF files with the gguf package alone, so that tests do not check v41 against itself."""

import math
from dataclasses import dataclass

import gguf
import numpy as np
from gguf import GGUFValueType

SPLIT_TYPES = {"split.no": GGUFValueType.UINT16, "split.count": GGUFValueType.UINT16}


@dataclass
class Tensor:
    type: gguf.GGMLQuantizationType
    shape: tuple  # in torch's order
    data: bytes | None = None  # None leaves a hole in a sparse file

    @property
    def nbytes(self):
        values, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // values * block_bytes

    def floats(self):
        return gguf.dequantize(np.frombuffer(self.data, np.uint8), self.type).reshape(self.shape)


def read_gguf(path):
    """The file's metadata and tensors."""
    reader = gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    tensors = {
        tensor.name: Tensor(tensor.tensor_type, tuple(tensor.shape.tolist()[::-1]), tensor.data.tobytes())
        for tensor in reader.tensors
    }
    return metadata, tensors


def write_gguf(path, metadata, tensors):
    writer = gguf.GGUFWriter(path, arch="")
    for key, value in metadata.items():
        if isinstance(value, list):
            writer.add_key_value(key, value, GGUFValueType.ARRAY, value_type(max(value)))
        else:
            writer.add_key_value(key, value, SPLIT_TYPES.get(key, value_type(value)))
    for name, tensor in tensors.items():
        writer.add_tensor_info(name, tensor.shape, np.float32, tensor.nbytes, raw_dtype=tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    with path.open("r+b") as file:
        position = aligned(path.stat().st_size)
        for tensor in tensors.values():
            file.seek(position)
            file.write(tensor.data or b"")
            position = aligned(position + tensor.nbytes)
        file.truncate(position)


def write_shards(folder, build, metadata, shards, count, tensor_count):
    """Writes `shards`, the first of `count`, and returns the first one's path."""
    paths = [folder / f"{build}-{index + 1:05d}-of-{count:05d}.gguf" for index in range(len(shards))]
    for index, (path, tensors) in enumerate(zip(paths, shards, strict=True)):
        split = {"split.no": index, "split.count": count, "split.tensors.count": tensor_count}
        write_gguf(path, (metadata if index == 0 else {}) | split, tensors)
    return paths[0]


def value_type(value):
    return GGUFValueType.UINT64 if isinstance(value, int) and value >= 2**31 else GGUFValueType.get_type(value)


def aligned(position):
    return gguf.GGUFWriter.ggml_pad(position, gguf.GGUF_DEFAULT_ALIGNMENT)
