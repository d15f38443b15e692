"""The tokenizer's data, as a header holds it."""

from dataclasses import dataclass, field

from gguf import Keys

from v41.checkpoint.metadata import Metadata

TOKENIZER_MODEL = "gpt2"
PRE_TOKENIZER = "joyai-llm"


@dataclass(frozen=True)
class Vocabulary:
    tokens: tuple[str, ...] = field(repr=False)
    token_types: tuple[int, ...] = field(repr=False)  # values of gguf.TokenType
    merges: tuple[str, ...] = field(repr=False)  # "left right", by priority
    bos_token_id: int
    eos_token_id: int


def read_vocabulary(metadata: Metadata) -> Vocabulary:
    metadata.expect(Keys.Tokenizer.MODEL, TOKENIZER_MODEL, "byte-level BPE")
    metadata.expect(Keys.Tokenizer.PRE, PRE_TOKENIZER, "DeepSeek's rules for splitting text")
    tokens = metadata.array(Keys.Tokenizer.LIST, str)
    token_types = metadata.array(Keys.Tokenizer.TOKEN_TYPE, int)
    if len(token_types) != len(tokens):
        raise metadata.refusal(Keys.Tokenizer.TOKEN_TYPE, f"a type for each of the {len(tokens)} tokens")

    def token_id(key: str) -> int:
        value = metadata.integer(key, minimum=0)
        if value >= len(tokens):
            raise metadata.refusal(key, f"a token id below {len(tokens)}")
        return value

    merges = metadata.array(Keys.Tokenizer.MERGES, str)
    return Vocabulary(tokens, token_types, merges, token_id(Keys.Tokenizer.BOS_ID), token_id(Keys.Tokenizer.EOS_ID))
