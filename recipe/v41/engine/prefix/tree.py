"""Cached conversations as a tree of token blocks, so that common prefixes are held once and found to the token."""

import hashlib
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from v41.memory.kv.pages import PAGE_TOKENS

TOKEN_BYTES = 4
NAME_BYTES = 16
BLOCK_BYTES = PAGE_TOKENS * TOKEN_BYTES
_NO_TOKEN_BIT = 1 << 31


class Kind(IntEnum):
    """What an entry holds. The numbers are stored in files, so they must not change."""

    ROOT = 0  # one for each cache salt
    BLOCK = 1  # a page of global rows
    SNAPSHOT = 2
    PARTIAL_SNAPSHOT = 3  # from the middle of a prefill, so without the decoder's windows


@dataclass(eq=False, slots=True)
class Entry:
    """A block or a snapshot. Its parent is the last whole block before it, and `tokens` are those that follow.

    So a snapshot is tied to no single block: any sibling block that begins with its tokens has its rows.
    """

    name: bytes
    kind: Kind
    parent: "Entry | None" = field(repr=False)
    start: int
    tokens: bytes = field(repr=False)
    pages: tuple[int, ...] = ()  # none unless it is in RAM
    on_disk: bool = False  # also true while it is being written
    used: float = 0
    at_fork: bool = False  # a snapshot that serves other conversations, so its own never outdates it
    blocks: list["Entry"] = field(default_factory=list, repr=False)  # sorted by their tokens
    snapshots: list["Entry"] = field(default_factory=list, repr=False)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens) // TOKEN_BYTES


@dataclass(frozen=True)
class Match:
    length: int  # tokens in the longest cached prefix
    blocks: list[Entry]  # the blocks that hold the prefix's rows
    snapshots: list[Entry]  # the snapshots taken within the prefix

    @property
    def goes_on(self) -> bool:
        """Whether a cached conversation continues past the prefix."""
        return bool(self.blocks) and (self.blocks[-1].end > self.length or bool(self.blocks[-1].blocks))


def pack(tokens: Sequence[int]) -> bytes:
    return np.array(tokens, dtype="<u4").tobytes()


def image_tokens(key: bytes, count: int) -> bytes:
    """What stands for an image's positions: words drawn from its `key`, none of which is a token id.

    One word may be another image's by chance. That is harmless in the first place, where all images have one vector.
    """
    words = np.frombuffer(hashlib.shake_256(key).digest(count * TOKEN_BYTES), "<u4")
    return bytes((words | _NO_TOKEN_BIT).astype("<u4").data)


def root_name(salt: str | None) -> bytes:
    return _digest(b"" if salt is None else b"salt" + salt.encode(errors="surrogatepass"))


def entry_name(parent: bytes, kind: Kind, tokens: bytes) -> bytes:
    """A chained hash of the salt and every token up to the entry's end."""
    return _digest(parent + bytes([kind]) + tokens)


class Tree:
    def __init__(self) -> None:
        self._roots: dict[bytes, Entry] = {}
        self.tips: set[Entry] = set()  # each conversation's last block

    def root(self, name: bytes) -> Entry:
        """The root with this name, or a new one. The tree keeps a root only while it has children."""
        return self._roots.get(name) or Entry(name, Kind.ROOT, None, 0, b"")

    def match(self, root: bytes, tokens: bytes) -> Match:
        parent, length = self.root(root), 0
        blocks, snapshots = [], []
        for offset in range(0, len(tokens), BLOCK_BYTES):
            part = tokens[offset : offset + BLOCK_BYTES]
            block, shared = nearest_block(parent, part)
            if block is None:
                break
            blocks.append(block)
            length += shared
            snapshots += [each for each in parent.snapshots if each.end <= length and part.startswith(each.tokens)]
            if shared < PAGE_TOKENS:
                break
            parent = block
        return Match(length, blocks, snapshots)

    def add(self, parent: Entry, kind: Kind, tokens: bytes) -> Entry:
        entry = Entry(entry_name(parent.name, kind, tokens), kind, parent, parent.end, tokens)
        if parent.kind is Kind.ROOT:
            self._roots[parent.name] = parent
        if kind is Kind.BLOCK:
            insort(parent.blocks, entry, key=_tokens_of)
            self.tips.discard(parent)
            self.tips.add(entry)
        else:
            parent.snapshots.append(entry)
        return entry

    def remove(self, entry: Entry) -> list[Entry]:
        """Removes `entry` and its descendants, and returns them, children first. A removed entry gives none."""
        parent = entry.parent
        if parent is None:
            return []
        (parent.blocks if entry.kind is Kind.BLOCK else parent.snapshots).remove(entry)
        if parent.kind is Kind.BLOCK and not parent.blocks:
            self.tips.add(parent)
        elif parent.kind is Kind.ROOT and not (parent.blocks or parent.snapshots):
            del self._roots[parent.name]
        removed = [entry]
        for each in removed:
            removed += [*each.blocks, *each.snapshots]
            each.parent, each.blocks, each.snapshots = None, [], []
        self.tips.difference_update(removed)
        return removed[::-1]

    def __iter__(self) -> Iterator[Entry]:
        """Every entry but the roots, parents before their children."""
        found = list(self._roots.values())
        for entry in found:
            found += [*entry.blocks, *entry.snapshots]
        return (entry for entry in found if entry.kind is not Kind.ROOT)


def nearest_block(parent: Entry, tokens: bytes) -> tuple[Entry | None, int]:
    """The child that shares the most leading tokens, if any does, and how many."""
    place = bisect_left(parent.blocks, tokens, key=_tokens_of)
    neighbours = parent.blocks[max(place - 1, 0) : place + 1]
    if neighbours and len(tokens) == BLOCK_BYTES and neighbours[-1].tokens == tokens:
        return neighbours[-1], PAGE_TOKENS
    best = max(neighbours, key=lambda block: (shared_tokens(block.tokens, tokens), bool(block.pages)), default=None)
    shared = 0 if best is None else shared_tokens(best.tokens, tokens)
    return (best if shared else None), shared


def shared_tokens(first: bytes, second: bytes) -> int:
    count = min(len(first), len(second)) // TOKEN_BYTES
    differing = np.flatnonzero(np.frombuffer(first, "<u4", count) != np.frombuffer(second, "<u4", count))
    return int(differing[0]) if len(differing) else count


def _tokens_of(entry: Entry) -> bytes:
    return entry.tokens


def _digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=NAME_BYTES).digest()
