"""Conversations as tensors: packed into rows, with the token that each copied token comes from."""

import math
import re
from collections.abc import Iterable, Iterator
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from training.conversations import TASKS, Conversation, conversation
from training.dice import Dice
from training.geometry import ENGRAM_BUCKETS, POCKET
from training.vocabulary import plain_pieces, tokenizer_of
from v41.checkpoint.synth.hashing import fold_spellings, make_engram_hash
from v41.checkpoint.synth.vocabulary import PAD_TOKEN_ID
from v41.checkpoint.vocabulary import Vocabulary

ROW_TOKENS = 768
ANCHORS = 24
NONE = -1

_ALIGNMENT = POCKET.candidate_block_size  # of a conversation in its row, so that pairs and blocks are as when served
_MOST_CROWDING = math.log(2 * POCKET.index_top_k)
_REPLY = re.compile("<｜Assistant｜></?think>(.*?<｜end▁of▁sentence｜>)", re.DOTALL)
_WITHIN_A_WORD = re.compile("[A-Za-z0-9_▁｜]")  # or within the name of a control token


class Batch(NamedTuple):
    """A batch of packed conversations. Each field is [rows, ROW_TOKENS], unless it says otherwise."""

    tokens: Tensor
    engram_rows: Tensor  # [rows, ROW_TOKENS, columns]
    conversation: Tensor  # the number of the token's conversation within its row
    task: Tensor
    taught: Tensor  # whether the next token is part of a reply
    source: Tensor  # where in the row the next token is copied from, or NONE
    crowding: Tensor  # above 0 for a needle's filler: the logarithm of the number of like rows that it stands for
    positions: Tensor
    anchors: Tensor  # [rows, ANCHORS]: the drafter starts after these tokens

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(part.to(device) for part in self))


Fields = dict[str, np.ndarray]


class Batches(Dataset):
    """An endless data set of batches, each of which depends only on the seed and its number."""

    def __init__(self, vocabulary: Vocabulary, seed: str, rows: int) -> None:
        self.engram_hash = make_engram_hash(POCKET, fold_spellings(vocabulary.tokens), PAD_TOKEN_ID, ENGRAM_BUCKETS)
        self._tokenizer = tokenizer_of(vocabulary)
        self._pieces = plain_pieces(vocabulary)
        self._seed = seed
        self._rows = rows

    def __getitem__(self, number: int) -> Batch:
        rng = Dice(f"{self._seed} {number}", self._pieces)
        drawn, total = [], 0
        while total < self._rows * ROW_TOKENS:
            fields = self.encode(conversation(rng), rng)
            if len(fields["tokens"]) <= ROW_TOKENS:
                drawn.append(fields)
                total += len(fields["tokens"])
        rows: list[list[Fields]] = [[] for _ in range(self._rows)]
        for fields in sorted(drawn, key=lambda fields: -len(fields["tokens"])):
            if _length(emptiest := min(rows, key=_length)) + len(fields["tokens"]) <= ROW_TOKENS:
                emptiest.append(fields)
        return _stacked(rows, rng)

    def of(self, talks: Iterable[Conversation]) -> Batch:
        """One batch of all `talks`, in as many rows as they take."""
        rng = Random(self._seed)
        rows: list[list[Fields]] = [[]]
        for fields in (self.encode(talk, rng) for talk in talks):
            if _length(rows[-1]) + len(fields["tokens"]) > ROW_TOKENS:
                rows.append([])
            rows[-1].append(fields)
        return _stacked(rows, rng)

    def encode(self, talk: Conversation, rng: Random) -> Fields:
        encoding = self._tokenizer.encode(talk.text, add_special_tokens=False)
        tokens = encoding.ids + [PAD_TOKEN_ID] * (-len(encoding.ids) % _ALIGNMENT)
        starts = np.array([start for start, _ in encoding.offsets])

        def covering(start: int, stop: int) -> range:
            """The tokens that cover a span of characters. A character of several bytes has several tokens."""
            first = np.searchsorted(starts, starts[np.searchsorted(starts, start, side="right") - 1])
            return range(first, np.searchsorted(starts, stop))

        taught = np.zeros(len(tokens), dtype=bool)
        source = np.full(len(tokens), NONE)
        crowding = np.zeros(len(tokens), dtype=np.float32)
        replies = [reply.span(1) for reply in _REPLY.finditer(talk.text)]
        for reply in replies:
            taught[np.array(covering(*reply)) - 1] = True
        for origin, copy, length in (*_copies(talk, replies), *_named(talk, replies)):
            # One token further, whose source shows that the copy has ended.
            for token in range((span := covering(copy, copy + length)).start, span.stop + 1):
                character = origin + min(max(starts[token] - copy, 0), length)
                byte = token - np.searchsorted(starts, starts[token])
                source[token - 1] = covering(character, character + 1).start + byte
        amount = rng.uniform(0.01, _MOST_CROWDING)
        for start, stop in _filler_spans(talk):
            crowding[covering(start, stop)] = amount
        crowding[source[source != NONE]] = 0
        return {
            "tokens": np.array(tokens),
            "engram_rows": self.engram_hash.rows(tokens, 0, len(tokens))[:, 0],
            "task": np.full(len(tokens), list(TASKS).index(talk.task)),
            "taught": taught,
            "source": np.where(taught, source, NONE),
            "crowding": crowding,
        }


def _copies(talk: Conversation, replies: list[tuple[int, int]]) -> Iterator[tuple[int, int, int]]:
    """For each copy in a reply: where the model was last told that text, where the copy is, and its length."""
    for text in sorted(talk.copies, key=len):  # a longer copy overrules one that is part of it
        origin = None
        for start in _whole_occurrences(text, talk.text):
            if not any(first <= start < stop for first, stop in replies):
                origin = start
            elif origin is not None:
                yield origin, start, len(text)


def _named(talk: Conversation, replies: list[tuple[int, int]]) -> Iterator[tuple[int, int, int]]:
    """Like `_copies`, for the names in a tool call. Their origin is where a schema declares them."""
    for name in map(re.escape, talk.names):
        as_tool, as_parameter = rf'(?<={{"name": "){name}(?=")', rf'(?<="){name}(?=": {{"type": "(?!object))'
        for element, declaration in (("invoke", as_tool), ("parameter", as_parameter)):
            origin = re.search(declaration, talk.text)
            for use in re.finditer(rf'(?<={element} name="){name}(?=")', talk.text):
                if origin and any(first <= use.start() < stop for first, stop in replies):
                    yield origin.start(), use.start(), len(use[0])


def _filler_spans(talk: Conversation) -> Iterator[tuple[int, int]]:
    for stretch in talk.filler:
        yield from ((start, start + len(stretch)) for start in _whole_occurrences(stretch, talk.text))


def _whole_occurrences(part: str, text: str) -> Iterator[int]:
    start = -1
    while (start := text.find(part, start + 1)) >= 0:
        stop = start + len(part)
        if not _WITHIN_A_WORD.search(text[start - 1 : start] + text[stop : stop + 1]):
            yield start


def _stacked(rows: list[list[Fields]], rng: Random) -> Batch:
    joined = [_joined(row, rng) for row in rows]
    return Batch(**{name: torch.from_numpy(np.stack([row[name] for row in joined])) for name in Batch._fields})


def _length(row: list[Fields]) -> int:
    return sum(len(fields["tokens"]) for fields in row)


def _joined(row: list[Fields], rng: Random) -> Fields:
    """Packs one row. It starts anywhere in the context, so the model meets the rounding of RoPE's large angles."""
    joined = {
        "tokens": np.full(ROW_TOKENS, PAD_TOKEN_ID),
        "engram_rows": np.zeros((ROW_TOKENS, POCKET.engram_columns), dtype=np.int64),
        "conversation": np.full(ROW_TOKENS, len(row)),
        "task": np.full(ROW_TOKENS, NONE),
        "taught": np.zeros(ROW_TOKENS, dtype=bool),
        "source": np.full(ROW_TOKENS, NONE),
        "crowding": np.zeros(ROW_TOKENS, dtype=np.float32),
        "positions": np.arange(ROW_TOKENS) + rng.randrange(POCKET.context_length - ROW_TOKENS),
    }
    start = 0
    for place, fields in enumerate(row):
        span = slice(start, start + len(fields["tokens"]))
        moved = np.where(fields["source"] == NONE, NONE, fields["source"] + start)
        for name, values in (fields | {"source": moved, "conversation": place}).items():
            joined[name][span] = values
        start = span.stop
    taught = np.flatnonzero(joined["taught"]).tolist() or [0]
    return joined | {"anchors": np.array(rng.choices(taught, k=ANCHORS))}
