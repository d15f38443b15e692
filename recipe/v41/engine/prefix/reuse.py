"""Chooses where in a prompt computing starts, says why, and finds the forks at which a snapshot will serve others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from v41.checkpoint.geometry import Geometry
from v41.engine.prefix.tree import TOKEN_BYTES, Entry, Kind, Match, Tree, image_tokens, pack, root_name
from v41.memory.kv.pages import PAGE_TOKENS, pages_for
from v41.model.image import ImageSpan
from v41.model.step import decoder_start, replay_start

WORTH_SHARING = PAGE_TOKENS
"""Fewer tokens than this are computed again, which costs less than a snapshot or a wait for another request."""


@dataclass(frozen=True)
class Prompt:
    root: bytes
    tokens: bytes  # all but the last, which is always computed. An image is there by its content
    system_tokens: int = 0  # those before the first user message
    reuse: bool = True  # False if every token must run, for its log-probabilities

    @staticmethod
    def of(
        tokens: Sequence[int],
        salt: str | None,
        user_token: int | None = None,
        *,
        reuse: bool = True,
        images: Sequence[ImageSpan] = (),
    ) -> "Prompt":
        system_tokens = tokens.index(user_token) if user_token is not None and user_token in tokens else 0
        packed = bytearray(pack(tokens[:-1]))
        for image in images:
            packed[image.start * TOKEN_BYTES : image.stop * TOKEN_BYTES] = image_tokens(image.key, image.grid.tokens)
        return Prompt(root_name(salt), bytes(packed), system_tokens, reuse)

    @property
    def logits_from(self) -> int:
        return len(self.tokens) // TOKEN_BYTES

    def first(self, count: int) -> bytes:
        return self.tokens[: count * TOKEN_BYTES]


@dataclass(frozen=True)
class Reuse:
    shared: int  # tokens in common with a cached conversation
    start: int
    rows: int
    blocks: list[Entry]  # the blocks that hold the reused rows
    snapshot: Entry | None
    passed: list[Entry]  # the prefix's snapshots before `start`
    forks: tuple[int, ...] = ()  # where the prefill stops for a snapshot

    @property
    def entries(self) -> list[Entry]:
        return [*self.blocks, self.snapshot] if self.snapshot else self.blocks

    def explain(self, *, from_disk: bool) -> str:
        place = "on disk" if from_disk else "in RAM"
        if not self.shared:
            return "no cached conversation begins like it"
        common = f"matches a conversation {place} up to token {self.shared:,}"
        if self.snapshot is None and not self.start:
            return f"{common}, too few to skip any without a snapshot"
        if self.snapshot is None:
            return f"{common}; no snapshot is near, so {self.rows - self.start:,} are replayed"
        if self.start < self.shared:
            return f"{common}, with a snapshot {self.shared - self.start:,} earlier"
        return f"{common}, with a snapshot there"


def best_reuse(geometry: Geometry, tree: Tree, prompt: Prompt) -> Reuse:
    """Where `prompt` starts, and its forks: where it leaves a cached conversation, and where its system prompt ends."""
    if not prompt.reuse:
        return Reuse(0, 0, 0, [], None, [])
    match, system = tree.match(prompt.root, prompt.tokens), prompt.system_tokens
    plain = _latest_start(geometry, match, prompt.logits_from)
    forks = []
    if match.goes_on and match.length < prompt.logits_from and plain.rows - plain.start >= WORTH_SHARING:
        # First messages often open alike, but only a snapshot before them serves every conversation.
        forks.append(system if 0 <= match.length - system < WORTH_SHARING < system else plain.rows)
        match = tree.match(prompt.root, prompt.first(forks[0]))
    if plain.shared < system < prompt.logits_from and system - max([plain.start, *forks]) >= WORTH_SHARING:
        forks.append(system)
    if not forks:
        return plain
    chosen = _latest_start(geometry, match, forks[0])
    return replace(chosen, shared=plain.shared, forks=tuple(fork for fork in forks if fork > chosen.start))


def _latest_start(geometry: Geometry, match: Match, logits_from: int) -> Reuse:
    """The latest start that the cache allows. `match` is for the prompt's tokens before `logits_from`."""
    rows = match.length - match.length % 2  # a row of the compressing layers stands for a pair of tokens
    start = replay_start(geometry, rows, logits_from)
    partial_limit = decoder_start(geometry, logits_from)
    usable = [
        snapshot
        for snapshot in match.snapshots
        if snapshot.end >= start and (snapshot.kind is Kind.SNAPSHOT or snapshot.end <= partial_limit)
    ]
    snapshot = max(usable, key=lambda each: (each.end, bool(each.pages)), default=None)
    if snapshot is not None:
        start, rows = snapshot.end, max(rows, snapshot.end)
    elif start == 0 and rows < WORTH_SHARING:
        rows = 0  # so a prompt that only opens like another gets the very bits of a cold run
    passed = [each for each in match.snapshots if each.end < start]
    return Reuse(match.length, start, rows, match.blocks[: pages_for(rows)], snapshot, passed)
