"""Allocation and eviction of the pool's pages. It is only bookkeeping, and touches no page's bytes."""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain

from v41.engine.prefix.tree import BLOCK_BYTES, TOKEN_BYTES, Entry, Kind, Match, Tree, nearest_block


class Index:
    """Counts references to pages. A page is free once no entry, running request or write to disk holds it."""

    def __init__(self, pages: range) -> None:
        self.tree = Tree()
        self.capacity = len(pages)
        self.on_removal: Callable[[Entry], None] = lambda entry: None
        self._free = list(reversed(pages))
        self._holders: Counter[int] = Counter()
        # The entries in RAM, least recently used first. A block is always more recent than its descendants.
        self._recent: OrderedDict[Entry, None] = OrderedDict()
        self._outdated: OrderedDict[Entry, None] = OrderedDict()

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def take(self, count: int) -> tuple[int, ...]:
        """Allocates `count` free pages, which the caller then holds."""
        pages = tuple(self._free.pop() for _ in range(count))
        self.hold(pages)
        return pages

    def hold(self, pages: Iterable[int]) -> None:
        self._holders.update(pages)

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                self._free.append(page)

    def place(self, entry: Entry, pages: Sequence[int]) -> None:
        """Records that `pages` have the entry's bytes, and takes a reference to them."""
        entry.pages = tuple(pages)
        self.hold(pages)
        self._recent[entry] = None

    def add_rows(self, root: bytes, tokens: bytes, pages: Sequence[int]) -> list[Entry]:
        """Returns the blocks that hold the rows of `tokens`.

        Rows that are cached already stay, so that a conversation's results do not depend on who else has read it.
        """
        parent = self.tree.root(root)
        blocks = []
        for offset, page in zip(range(0, len(tokens), BLOCK_BYTES), pages, strict=False):
            part = tokens[offset : offset + BLOCK_BYTES]
            block, shared = nearest_block(parent, part)
            if block is None or shared * TOKEN_BYTES < len(part):
                block = self.tree.add(parent, Kind.BLOCK, part)
                self.drop_beginnings_of(block, on_disk_too=False)
            if not block.pages and block.tokens == part:
                self.place(block, [page])
            blocks.append(block)
            parent = block
        return blocks

    def add_snapshot(self, blocks: Sequence[Entry], kind: Kind, tokens: bytes, pages: Sequence[int]) -> Entry:
        """Adds a snapshot at the end of `tokens`, for which `add_rows` returned `blocks`."""
        parent, tail = blocks[-1].parent, tokens[blocks[-1].start * TOKEN_BYTES :]
        assert parent is not None
        same = (each for each in parent.snapshots if each.kind is kind and each.tokens == tail)
        snapshot = next(same, None) or self.tree.add(parent, kind, tail)
        if not snapshot.pages:
            self.place(snapshot, pages)
        return snapshot

    def drop_beginnings_of(self, block: Entry, *, on_disk_too: bool) -> None:
        """Removes the shorter blocks that `block` has made needless."""
        assert block.parent is not None
        for other in [each for each in block.parent.blocks if each is not block]:
            if block.tokens.startswith(other.tokens) and (on_disk_too or not other.on_disk):
                self.remove(other)

    def drop_unproven(self, match: Match) -> None:
        """Removes what only unfinished prefills have left. A full snapshot follows finite logits, so it stays."""
        for snapshot in match.snapshots:
            if snapshot.kind is Kind.PARTIAL_SNAPSHOT:
                self.remove(snapshot)
        for block in reversed(match.blocks):
            assert block.parent is not None
            within = [each for each in block.parent.snapshots if block.tokens.startswith(each.tokens)]
            if block.blocks or any(each.kind is Kind.SNAPSHOT for each in [*within, *block.snapshots]):
                break
            self.remove(block)

    def touch(self, entries: Sequence[Entry]) -> None:
        """Marks `entries` as just used. They are a conversation's blocks from its first on, then any snapshots."""
        now = time.time()
        for entry in reversed(entries):
            entry.used = now
            if entry.pages:
                self._outdated.pop(entry, None)
                self._recent[entry] = None
                self._recent.move_to_end(entry)

    def outdate(self, snapshots: Iterable[Entry]) -> None:
        """Makes snapshots that their conversation has passed the first to be evicted: a replay can replace them."""
        for snapshot in snapshots:
            if snapshot in self._recent and not snapshot.at_fork:
                del self._recent[snapshot]
                self._outdated[snapshot] = None

    def next_to_evict(self, pinned: Collection[int]) -> Entry | None:
        """The next entry to evict, among those whose pages are not `pinned`."""
        return next((entry for entry in chain(self._outdated, self._recent) if entry.pages[0] not in pinned), None)

    def evict(self, entry: Entry) -> None:
        if entry.on_disk:
            self._leave_ram(entry)
        else:
            self.remove(entry)

    def remove(self, entry: Entry) -> None:
        """Removes `entry` and all its descendants."""
        for each in self.tree.remove(entry):
            self._leave_ram(each)
            self.on_removal(each)

    def _leave_ram(self, entry: Entry) -> None:
        self._recent.pop(entry, None)
        self._outdated.pop(entry, None)
        self.release(entry.pages)
        entry.pages = ()
