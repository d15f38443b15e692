"""A made-up byte-level BPE vocabulary that has the tokens DeepSeek's chat format is written in."""

import string
from collections.abc import Iterator
from itertools import islice

from gguf import TokenType
from tokenizers.pre_tokenizers import ByteLevel

from v41.checkpoint.vocabulary import Vocabulary
from v41.errors import InputError

PAD_TOKEN_ID = 2

_LEADING_TOKENS = ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜▁pad▁｜>")
# In the release's order, so that the same ones survive skip_special_tokens.
_CHAT_TOKENS = (
    "<｜System｜>",
    "<｜User｜>",
    "<｜Assistant｜>",
    "<think>",
    "</think>",
    "｜DSML｜",
    "<｜latest_reminder｜>",
    "<｜action｜>",
    "<｜query｜>",
    "<｜authority｜>",
    "<｜domain｜>",
    "<｜title｜>",
    "<｜read_url｜>",
)
SPACE = "Ġ"  # its byte-level spelling
_VOWELS = "aeiou"
_CONSONANTS = "".join(letter for letter in string.ascii_lowercase if letter not in _VOWELS)


def make_vocabulary(size: int) -> Vocabulary:
    alphabet = sorted(ByteLevel.alphabet())
    fixed = len(_LEADING_TOKENS) + len(alphabet) + len(_CHAT_TOKENS)
    if size <= fixed:
        raise InputError(f"a vocabulary of {size} tokens is too small: bytes and control tokens alone take {fixed}")
    merges = list(islice(_syllable_merges(), size - fixed))
    ordinary = (*alphabet, *(left + right for left, right in merges))
    return Vocabulary(
        tokens=(*_LEADING_TOKENS, *ordinary, *_CHAT_TOKENS),
        token_types=(
            *map(_added_type, _LEADING_TOKENS),
            *[TokenType.NORMAL] * len(ordinary),
            *map(_added_type, _CHAT_TOKENS),
        ),
        merges=tuple(map(" ".join, merges)),
        bos_token_id=0,
        eos_token_id=1,
    )


def _added_type(token: str) -> TokenType:
    return TokenType.CONTROL if token.startswith("<｜") else TokenType.USER_DEFINED


def _syllable_merges() -> Iterator[tuple[str, str]]:
    """An endless series of merges, which spell pronounceable words of more and more syllables."""
    yield from ((consonant, vowel) for consonant in _CONSONANTS for vowel in _VOWELS)
    syllables = [consonant + vowel for consonant in _CONSONANTS for vowel in _VOWELS]
    words = [SPACE]
    while True:
        yield from ((word, syllable) for word in words for syllable in syllables)
        words = [word + syllable for word in words for syllable in syllables]
