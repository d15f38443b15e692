import json
import random
from dataclasses import replace

import pytest
from tokenizers import Tokenizer
from transformers import TokenizersBackend, tokenization_utils_tokenizers

from tests.data_files import official_tokenizer_file
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.tokenizer import build_tokenizer, write_tokenizer_files
from v41.errors import InputError
from v41.plugin.launcher.model_folder import write_model_folder

TEXTS = [
    "",
    "The quick brown fox doesn't jump; it's 1234567.89 metres away!",
    "  two spaces,\ttabs\t\tand trailing   \n\n\r\n  blank lines \n",
    "def f(x):\n    return {\"a\": x[0] ** 2, 'b': `y`}  # <b>&amp;</b> \\n C:\\dir\\file ~user @home\n",
    "深度求索发布了新模型。これはテストです、カタカナもある。한국어 문장입니다. 龥龦 ゟ゠ヿ㄀",
    "Привет, мир! Γειά σου. مرحبا بالعالم ١٢٣٤ שלום नमस्ते दुनिया สวัสดี",
    "café cafe\u0301 ﬁ ½ ² Ⅻ １２３４ \u00a0\u2003\u200b\ufeff \x00\x1b[0m \ufffd",
    "👩‍👩‍👧 🇯🇵 ∑∫√ €5 → ©",
    "<｜begin▁of▁sentence｜><｜System｜>Be brief.<｜User｜>Hi<｜Assistant｜><think>hm</think>Yo<｜end▁of▁sentence｜>",
    '<｜DSML｜ calls>\n<｜DSML｜ invoke name="f">\n</｜DSML｜ invoke> <dsml:x></dsml:x> <｜User <think ｜DSML',
]


@pytest.fixture(scope="module")
def official():
    return Tokenizer.from_file(str(official_tokenizer_file()))


@pytest.fixture(scope="module")
def rebuilt(releases, tmp_path_factory):
    """The release's tokenizer, after a trip through the file that vLLM loads."""
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer_files(releases["A"], folder)
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def assert_alike(ours, theirs, text):
    encoded, expected = ours.encode(text), theirs.encode(text)
    assert (encoded.ids, encoded.offsets) == (expected.ids, expected.offsets)
    for skip in (False, True):
        assert ours.decode(expected.ids, skip) == theirs.decode(expected.ids, skip)


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_release_text_gives_the_official_ids(rebuilt, official, text):
    assert_alike(rebuilt, official, text)


def test_shuffled_text_gives_the_official_ids(rebuilt, official):
    rng = random.Random(0)
    added = [token.content for token in official.get_added_tokens_decoder().values()]
    pieces = [*"".join(TEXTS), *" ".join(TEXTS).split(" "), *added[::20]]
    for _ in range(300):
        assert_alike(rebuilt, official, "".join(rng.choices(pieces, k=40)))
        words = [official.decode([token]) for token in rng.choices(range(128_000), k=40)]
        assert_alike(rebuilt, official, "".join(words))


def test_every_token_has_its_official_id_and_visibility(rebuilt, official):
    assert rebuilt.get_vocab() == official.get_vocab()
    ours, theirs = (
        {token_id: token.special for token_id, token in tokenizer.get_added_tokens_decoder().items()}
        for tokenizer in (rebuilt, official)
    )
    assert ours == theirs
    assert rebuilt.decode([0, 128803, 128821, 128825, 1], skip_special_tokens=True) == "<｜User｜><think>｜DSML｜"


def test_transformers_neither_doubts_nor_changes_the_split_rules(releases, official, tmp_path, monkeypatch):
    """Before 5.23, transformers treated every type of model as later versions treat Mistral's. So we pose as that."""
    write_model_folder(releases["A"], folder := tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "mistral"}))
    monkeypatch.setattr(tokenization_utils_tokenizers.logger, "warning", pytest.fail)
    loaded = TokenizersBackend.from_pretrained(folder, local_files_only=True)
    for text in TEXTS:
        assert loaded.encode(text) == official.encode(text).ids


def test_tiny_matches_its_own_files(tiny_dir, tmp_path):
    checkpoint = open_checkpoint(tiny_dir)
    tokenizer = build_tokenizer(checkpoint)
    chat = json.loads((tiny_dir / "chat-prompt.json").read_text())
    assert tokenizer.encode(chat["text"]).ids == chat["ids"]
    supplied = Tokenizer.from_file(str(tiny_dir / "tokenizer.json"))
    for text in TEXTS:
        assert_alike(tokenizer, supplied, text)

    write_tokenizer_files(checkpoint, tmp_path)
    written, expected = (json.loads((folder / "tokenizer_config.json").read_text()) for folder in (tmp_path, tiny_dir))
    assert written == expected


def test_synthetic_tokenizer_spells_any_text_and_has_the_chat_tokens(synth_dir):
    tokenizer = build_tokenizer(open_checkpoint(synth_dir))
    for text in TEXTS:
        assert tokenizer.decode(tokenizer.encode(text).ids, skip_special_tokens=False) == text
    for token in ("<｜System｜>", "<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "｜DSML｜"):
        (token_id,) = tokenizer.encode(token).ids
        assert tokenizer.decode([0, token_id, 1], skip_special_tokens=True) == token


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda words: {"merges": (*words.merges, "q zz")}, "'q zz', which does not join"),
        (lambda words: {"merges": ("q q",)}, "'q q', which does not join"),
        (lambda words: {"tokens": (*words.tokens[:-1], "!")}, "has '!' at 3 and 511"),
    ],
)
def test_a_broken_vocabulary_is_refused(synth_dir, change, cause):
    checkpoint = open_checkpoint(synth_dir)
    vocabulary = replace(checkpoint.vocabulary, **change(checkpoint.vocabulary))
    with pytest.raises(InputError, match=cause):
        build_tokenizer(replace(checkpoint, vocabulary=vocabulary))
