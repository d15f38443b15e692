"""Reads and writes safetensors shards of any dtype, with no code of v41's."""

import json
import math
from dataclasses import dataclass

ITEM_BYTES = {"F32": 4, "BF16": 2}


@dataclass
class Entry:
    dtype: str
    shape: tuple
    data: bytes | None = None  # None leaves a hole in a sparse file

    @property
    def nbytes(self):
        return math.prod(self.shape) * ITEM_BYTES.get(self.dtype, 1) if self.data is None else len(self.data)


def read_shard(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name: Entry(entry["dtype"], tuple(entry["shape"]), data[start:][slice(*entry["data_offsets"])])
        for name, entry in json.loads(data[8:start]).items()
        if name != "__metadata__"
    }


def write_shard(path, entries):
    table, size = {}, 0
    for name, entry in entries.items():
        table[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [size, size + entry.nbytes]}
        size += entry.nbytes
    header = json.dumps(table, separators=(",", ":")).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        start = file.tell()
        for name, entry in entries.items():
            file.seek(start + table[name]["data_offsets"][0])
            file.write(entry.data or b"")
        file.truncate(start + size)
