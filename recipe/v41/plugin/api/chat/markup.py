"""Finds DeepSeek's markup in a reply, however the reply is split, and however loosely the model has spelled it."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import ClassVar

from deepseek_recipe import SpecialToken
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

THINK_START, THINK_END = SpecialToken.ThinkingStart.default_str(), SpecialToken.ThinkingEnd.default_str()
BOS, EOS, DSML = SpecialToken.Bos.default_str(), SpecialToken.Eos.default_str(), SpecialToken.Dsml.default_str()


class Kind(Enum):
    TEXT = auto()
    THINK = auto()
    WRAPPER = auto()  # round a reply's calls
    INVOKE = auto()
    PARAMETER = auto()
    NOISE = auto()  # markup that means nothing


@dataclass(frozen=True)
class Piece:
    kind: Kind
    text: str
    closes: bool = False
    has_marker_token: bool = False  # as against its letters in ordinary tokens

    def attribute(self, name: str) -> str | None:
        match = re.search(rf"""\s{name}\s*=\s*(?:"([^">]+)|'?([^\s'">]+))""", self.text)
        return None if match is None else match[1] or match[2]


_LONGEST_TAG = 256
_THINK_TAGS = (THINK_START, THINK_END)
_MARKERS = (*_THINK_TAGS, DSML)
_TAG_STARTS = (
    *(bracket + marker for bracket in ("<", "</") for marker in (DSML, f"｜{DSML}｜", "|DSML|")),
    DSML,
)
_WHOLE_TOKENS = (*_THINK_TAGS, BOS, EOS)
_BEGINNINGS = {start[:length] for start in (*_TAG_STARTS, *_WHOLE_TOKENS) for length in range(1, len(start))}
_LONGEST_BEGINNING = max(map(len, _BEGINNINGS))


def _any_of(texts: Sequence[str]) -> str:
    return "|".join(map(re.escape, texts))


_MARKUP = re.compile(rf"{_any_of(_WHOLE_TOKENS)}|({_any_of(_TAG_STARTS)})([^<>\n]{{0,{_LONGEST_TAG}}}>?)")
_TAG_BODY = re.compile(r"\s*(\w*)(\s*/?>?|\s+\w+\s*=.*)")  # a word, then the tag's end or its attributes
_TAG_KINDS = {"invoke": Kind.INVOKE, "param": Kind.PARAMETER, "call": Kind.WRAPPER, "tool": Kind.WRAPPER}


class Lexer:
    """Holds back only what may yet turn out to be markup."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._markers = _Markers(tokenizer)
        self._held = ""

    def read(self, text: str, tokens: Sequence[int], finished: bool) -> Iterator[Piece]:
        self._markers.note(tokens)
        text, done = self._held + text, 0
        end = len(text)
        while match := _MARKUP.search(text, done):
            if match[1] and match.end() == len(text) and not text.endswith(">") and not finished:
                end = match.start()
                break
            if match.start() > done:
                yield Piece(Kind.TEXT, text[done : match.start()])
            piece = self._classify(match)
            are_tokens = [self._markers.next_is_a_token(DSML) for _ in range(piece.text.count(DSML))]
            yield replace(piece, has_marker_token=any(are_tokens))
            done = match.start() + len(piece.text)
        starts = () if finished else range(max(done, len(text) - _LONGEST_BEGINNING), end)
        end = next((start for start in starts if text[start:] in _BEGINNINGS), end)
        if end > done:
            yield Piece(Kind.TEXT, text[done:end])
        self._held = text[end:]

    def _classify(self, match: re.Match[str]) -> Piece:
        closes = match[0].startswith("</")
        if match[0] in _THINK_TAGS:
            return Piece(Kind.THINK if self._markers.next_is_a_token(match[0]) else Kind.TEXT, match[0], closes)
        if match[1] is None:
            return Piece(Kind.NOISE, match[0])
        if body := _TAG_BODY.fullmatch(match[2]):
            kind = next((kind for stem, kind in _TAG_KINDS.items() if stem in body[1].lower()), Kind.NOISE)
            if kind is not Kind.NOISE or match[2].endswith(">"):
                return Piece(kind, match[0], closes)
        return Piece(Kind.NOISE, match[1], closes)  # a stray marker: what follows it is ordinary text


def _in_ordinary_tokens(text: str) -> str:
    """As the vocabulary writes its bytes."""
    ((letters, _),) = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)
    return str(letters)


class _Markers:
    """Tells the tokens in `_MARKERS` from the same letters in ordinary tokens, as in quoted code."""

    _BY_LETTERS: ClassVar[dict[str, str]] = {_in_ordinary_tokens(marker): marker for marker in _MARKERS}
    _LETTERS = re.compile(f"({_any_of(list(_BY_LETTERS))})")
    _LONGEST = max(map(len, _BY_LETTERS))

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # For each occurrence still to come in the text, which may lag the tokens.
        self._are_tokens: dict[str, deque[bool]] = {marker: deque() for marker in _MARKERS}
        self._tail = ""

    def note(self, tokens: Sequence[int]) -> None:
        for token in map(self._tokenizer.id_to_token, tokens):
            if token in _MARKERS:
                self._are_tokens[token].append(True)
                self._tail = ""
            else:
                *found, rest = self._LETTERS.split(self._tail + (token or ""))
                for letters in found[1::2]:
                    self._are_tokens[self._BY_LETTERS[letters]].append(False)
                self._tail = rest[-self._LONGEST :]

    def next_is_a_token(self, marker: str) -> bool:
        return self._are_tokens[marker].popleft() if self._are_tokens[marker] else True
