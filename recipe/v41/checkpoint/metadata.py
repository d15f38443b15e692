"""The keys of the two layouts, and typed access to their values."""

import math
import reprlib
from typing import Any, Literal, TypeVar

import numpy as np

from v41.checkpoint.header import Header
from v41.errors import InputError

Layout = Literal["A", "B"]
ARCHITECTURE = "deepseek41"

_Item = TypeVar("_Item")
_INT32_MAX = 2**31 - 1  # the kernels count in 32 bits

# The code spells keys as layout B does. These are the ones that layout A spells otherwise.
_LAYOUT_A_KEYS = {
    "attention.kv_source_layers": "kv_source_layer_ids",
    "attention.indexer.source_layers": "index_source_layer_ids",
    "attention.indexer.candidate_source_layer": "attention.candidate_source_layer_id",
    "attention.indexer.candidate_top_k_blocks": "attention.candidate_topk_blocks",
    "attention.indexer.candidate_block_size": "attention.candidate_block_size",
    "ple.layers": "engram.layer_ids",
    "ple.ngram_size": "engram_max_ngram_size",
    "ple.heads_per_ngram": "engram_n_heads",
    "embedding_length_per_layer_input": "engram_head_dim",
    "engram.pad_token_id": "engram_pad_token_id",
}
_UNPREFIXED = ("general.", "split.", "tokenizer.")


def stored_key(key: str, layout: Layout) -> str:
    """How a file of this layout spells `key`."""
    if key.startswith(_UNPREFIXED):
        return key
    return f"{ARCHITECTURE}.{_LAYOUT_A_KEYS.get(key, key) if layout == 'A' else key}"


class Metadata:
    """Typed access to a first shard's metadata. A missing or mistyped value is an InputError that names its key."""

    def __init__(self, header: Header, layout: Layout) -> None:
        self.path = header.path
        self.layout = layout
        self._values = header.metadata

    def __contains__(self, key: str) -> bool:
        return stored_key(key, self.layout) in self._values

    def integer(self, key: str, minimum: int = 1) -> int:
        value = self._value(key)
        if type(value) is not int or value < minimum:
            raise self.refusal(key, f"an integer of at least {minimum}")
        if value > _INT32_MAX:
            raise self.refusal(key, f"an integer of at most {_INT32_MAX:,}")
        return value

    def positive(self, key: str) -> float:
        value = self._value(key)
        if type(value) not in (int, float) or not 0 < as_written(value) < math.inf:
            raise self.refusal(key, "a positive number")
        return as_written(value)

    def text(self, key: str) -> str:
        value = self._value(key)
        if not isinstance(value, str):
            raise self.refusal(key, "a string")
        return value

    def array(self, key: str, item_type: type[_Item]) -> tuple[_Item, ...]:
        value = self._value(key)
        # A GGUF array has one item type, so the first item speaks for all.
        if not isinstance(value, tuple) or (value and type(value[0]) is not item_type):
            raise self.refusal(key, f"an array of {item_type.__name__}")
        return value

    def expect(self, key: str, supported: object, meaning: str) -> None:
        if self._value(key) != supported:
            raise self.refusal(key, f"{supported!r} ({meaning})")

    def refusal(self, key: str, needed: str) -> InputError:
        value = self._value(key)
        found = reprlib.repr(list(value) if isinstance(value, tuple) else value)
        return InputError(f"{self.path}: {stored_key(key, self.layout)} is {found}; v41 needs {needed}")

    def _value(self, key: str) -> Any:
        if key not in self:
            raise InputError(f"{self.path} lacks the key {stored_key(key, self.layout)}")
        return self._values[stored_key(key, self.layout)]


def as_written(value: float) -> float:
    """The shortest decimal that is the same FP32 number: 1e-20, where the file has 9.999999682655225e-21."""
    with np.errstate(over="ignore"):
        return float(str(np.float32(value)))
