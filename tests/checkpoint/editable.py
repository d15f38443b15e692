"""A checkpoint's headers in a form that a test can damage and write back, as sparse files."""

from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from tests.checkpoint.gguf_files import read_gguf, write_gguf
from v41.checkpoint.files import open_checkpoint
from v41.errors import InputError


@dataclass
class File:
    name: str
    metadata: dict
    tensors: dict

    def copy(self):
        tensors = {name: replace(tensor) for name, tensor in self.tensors.items()}
        return File(self.name, dict(self.metadata), tensors)


@dataclass
class Editable:
    folder: Path
    shards: list[File]
    engram: File

    @classmethod
    def read(cls, folder):
        *shards, engram = files = [File(path.name, *read_gguf(path)) for path in sorted(folder.glob("*.gguf"))]
        for file in files:
            for name, tensor in file.tensors.items():
                if not name.startswith("engram_"):  # opening reads layout A's hash constants, and no other data
                    tensor.data = None
        return cls(folder, shards, engram)

    def copy(self, folder):
        return Editable(folder, [shard.copy() for shard in self.shards], self.engram.copy())

    @property
    def metadata(self):
        return self.shards[0].metadata

    def set(self, changes):
        """Changes keys of the first shard, given without their architecture. None removes one."""
        for key, value in changes.items():
            key = key if key.startswith(("general.", "tokenizer.", "split.")) else f"deepseek41.{key}"
            if value is None:
                del self.metadata[key]
            else:
                self.metadata[key] = value
        return self

    def holder(self, name):
        """The tensors of the file that has `name`."""
        return next(file.tensors for file in (*self.shards, self.engram) if name in file.tensors)

    def tensor(self, name):
        return self.holder(name)[name]

    def write(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        for file in (*self.shards, self.engram):
            write_gguf(self.folder / file.name, file.metadata, file.tensors)
        return self.folder

    def open(self):
        return open_checkpoint(self.write())

    def refusal(self):
        return refusal(self.write())


def refusal(path):
    """The message with which the checkpoint at `path` is refused."""
    with pytest.raises(InputError) as caught:
        open_checkpoint(path)
    return str(caught.value)
