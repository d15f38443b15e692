"""A byte-level BPE vocabulary for the tasks' own words. Every digit stays a token of its own."""

import json
import re
import string
from dataclasses import replace
from types import SimpleNamespace

from gguf import TokenType
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from training.conversations import conversation
from training.dice import Dice
from training.geometry import POCKET
from v41.checkpoint.synth.vocabulary import make_vocabulary
from v41.checkpoint.tokenizer import build_tokenizer
from v41.checkpoint.vocabulary import Vocabulary
from v41.checks.validate.needle_task import KEYS

_CONVERSATIONS = 1500
_KEY_MENTIONS = 200  # enough to make each of the needle's keys one token


def tokenizer_of(vocabulary: Vocabulary) -> Tokenizer:
    return build_tokenizer(SimpleNamespace(vocabulary=vocabulary, path="the new vocabulary"))


def plain_pieces(vocabulary: Vocabulary) -> list[str]:
    """The text of each ordinary token that is printable ASCII."""
    tokenizer, kinds = tokenizer_of(vocabulary), vocabulary.token_types
    texts = (tokenizer.decode([token]) for token, kind in enumerate(kinds) if kind == TokenType.NORMAL)
    return [text for text in texts if text.isascii() and text.replace("\n", " ").isprintable()]


def learn_vocabulary(seed: int) -> Vocabulary:
    """A synthetic checkpoint's bytes and control tokens, with other merges."""
    base = make_vocabulary(POCKET.vocab_size)
    added = [token for token, kind in zip(base.tokens, base.token_types, strict=True) if kind != TokenType.NORMAL]
    unmerged = re.compile("|".join([*map(re.escape, added), r"\d+", r"[^\x00-\x7f]+"]))
    rng = Dice(f"vocabulary {seed}", string.ascii_lowercase + " ")
    texts = [piece for _ in range(_CONVERSATIONS) for piece in unmerged.split(conversation(rng).text)]
    texts += [f" {key}" for key in KEYS] * _KEY_MENTIONS

    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = tokenizer_of(base).pre_tokenizer
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    size = len(alphabet) + len(base.merges)
    learner.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    )
    merges = json.loads(learner.to_str())["model"]["merges"]
    first = base.tokens.index(base.merges[0].replace(" ", ""))
    tokens = list(base.tokens)
    tokens[first : first + len(base.merges)] = dict.fromkeys(map("".join, merges))
    return replace(base, tokens=tuple(tokens), merges=tuple(map(" ".join, merges)))
