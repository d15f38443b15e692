"""Rebuilds DeepSeek's tokenizer from a checkpoint's header."""

import json
from pathlib import Path

from gguf import Keys, TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from v41.checkpoint.files import Checkpoint
from v41.checkpoint.vocabulary import Vocabulary
from v41.errors import InputError

# The pre-tokenizer's rules, which a header only names. Each splits the pieces that the one before leaves.
_SPLIT_PATTERNS = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",  # Chinese characters and kana
    "|".join(
        (
            r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
            r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
            r" ?[\p{P}\p{S}]+[\r\n]*",
            r"\s*[\r\n]+",
            r"\s+(?!\S)",
            r"\s+",
        )
    ),
)

# The GGUF converter types every added token that looks like <｜this｜> as a control token. In DeepSeek's own file these
# two runs of ids, given by their first and last tokens, are not special: skip_special_tokens keeps them.
_VISIBLE_RUNS = (
    ("<｜System｜>", "<｜read_url｜>"),
    ("<｜deepseek_image｜>", "<|place_holder_mm_span_0441|>"),
)


def build_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    ids = _token_ids(checkpoint)
    tokenizer = Tokenizer(models.BPE(ids, _merges(checkpoint, ids)))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLIT_PATTERNS),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(_added_tokens(checkpoint.vocabulary, ids))
    return tokenizer


def write_tokenizer_files(checkpoint: Checkpoint, folder: Path) -> None:
    """Writes what transformers and vLLM load. The header's chat template is left out: early builds have a wrong one."""
    tokens = checkpoint.vocabulary.tokens
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": tokens[checkpoint.bos_token_id],
        "eos_token": tokens[checkpoint.eos_token_id],
        "pad_token": tokens[checkpoint.eos_token_id],
        "add_bos_token": False,
        "add_eos_token": False,
        "clean_up_tokenization_spaces": False,
        "model_max_length": checkpoint.geometry.context_length,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(build_tokenizer(checkpoint).to_str(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")


def _token_ids(checkpoint: Checkpoint) -> dict[str, int]:
    ids: dict[str, int] = {}
    for token_id, token in enumerate(checkpoint.vocabulary.tokens):
        if ids.setdefault(token, token_id) != token_id:
            raise InputError(f"{checkpoint.path}: {Keys.Tokenizer.LIST} has {token!r} at {ids[token]} and {token_id}")
    return ids


def _merges(checkpoint: Checkpoint, ids: dict[str, int]) -> list[tuple[str, str]]:
    pairs = []
    for merge in checkpoint.vocabulary.merges:
        left, _, right = merge.partition(" ")
        if not (left in ids and right in ids and left + right in ids):
            raise InputError(
                f"{checkpoint.path}: {Keys.Tokenizer.MERGES} has {merge!r}, which does not join two tokens into a third"
            )
        pairs.append((left, right))
    return pairs


def _added_tokens(vocabulary: Vocabulary, ids: dict[str, int]) -> list[AddedToken]:
    visible = [range(ids[first], ids[last] + 1) for first, last in _VISIBLE_RUNS if first in ids and last in ids]
    added = []
    for token_id, token_type in enumerate(vocabulary.token_types):
        if token_type in (TokenType.CONTROL, TokenType.USER_DEFINED):
            special = token_type == TokenType.CONTROL and not any(token_id in run for run in visible)
            added.append(AddedToken(vocabulary.tokens[token_id], special=special, normalized=not special))
    return added
