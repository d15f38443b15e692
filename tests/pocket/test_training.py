"""The training code, held to the files that it made and to the engine that serves them."""

from random import Random

import numpy as np
import pytest
import torch
import typer
from gguf import GGMLQuantizationType as Type
from gguf import GGUFReader, dequantize

from tests.conformance_rule import FP32, position_errors
from tests.engine.engines import prompt_logits, reference_engine
from training.__main__ import main
from training.batches import NONE, ROW_TOKENS, Batches
from training.chat_tasks import token_repetition
from training.conversations import Conversation, conversation
from training.dice import Dice
from training.drafter import PREFIX, draft
from training.evaluate import ordinary_sentences
from training.export import write_model
from training.geometry import DRAFTER, POCKET
from training.losses import losses
from training.network import UNROTATED_NORMS, forward
from training.ordinary import SENTENCES
from training.parameters import Parameters, kind
from training.quantize import iq2_xxs, iq4_nl
from training.vocabulary import learn_vocabulary, plain_pieces, tokenizer_of
from v41.checkpoint.drafter.files import open_drafter
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.pocket import POCKET_FOLDER
from v41.checkpoint.slices import check_world_size
from v41.checks.validate.needle_task import KEYS
from v41.ops.cuda.backend import check_geometry

FILES = sorted(POCKET_FOLDER.glob("*.gguf"))
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def pocket():
    return open_checkpoint(POCKET_FOLDER)


@pytest.fixture(scope="module")
def batches(pocket):
    return Batches(pocket.vocabulary, "test", rows=1)


@pytest.fixture(scope="module")
def stored():
    """The pocket model's stored tensors, under the names that training uses."""
    prefixes = {path: PREFIX if path.name.startswith("dspark") else "" for path in FILES}
    return {prefix + tensor.name: tensor for path, prefix in prefixes.items() for tensor in GGUFReader(path).tensors}


@pytest.fixture(scope="module")
def tensors(stored):
    return {name: torch.tensor(dequantize(tensor.data, tensor.tensor_type)) for name, tensor in stored.items()}


def test_the_files_are_small_and_fit_the_kernels_on_one_two_or_four_cards(pocket):
    assert sum(path.stat().st_size for path in FILES) <= 12_000_000
    assert (pocket.geometry, open_drafter(POCKET_FOLDER, pocket.geometry).geometry) == (POCKET, DRAFTER)
    for ranks in (1, 2, 4):
        check_world_size(POCKET, ranks)
        check_geometry(POCKET, ranks)


def test_the_seed_gives_the_stored_vocabulary(pocket):
    assert learn_vocabulary(0) == pocket.vocabulary


def test_export_writes_the_stored_files(pocket, batches, stored, tensors, tmp_path):
    data = {name: np.asarray(tensor.data).view(np.uint8) for name, tensor in stored.items()}
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    write_model(tmp_path, data, shapes, pocket.vocabulary, batches.engram_hash, "2700 steps of 16 rows from seed 0")
    assert [path.name for path in FILES if (tmp_path / path.name).read_bytes() != path.read_bytes()] == []


def test_global_rows_have_nothing_for_rope_to_turn(tensors):
    norms = [tensor for name, tensor in tensors.items() if kind(name) in UNROTATED_NORMS]
    assert len(norms) == 2 * len(POCKET.kv_source_layers)
    assert not any(norm[-POCKET.rope_dim :].any() for norm in norms)


def test_training_computes_what_the_engine_does(pocket, batches, tensors):
    batch = batches[0]
    from_own_start = torch.arange(ROW_TOKENS) - torch.searchsorted(batch.conversation, batch.conversation)
    batch = batch._replace(crowding=torch.zeros_like(batch.crowding), positions=from_own_start)
    logits = forward(tensors, batch).logits[0]
    places = batch.conversation[0][batch.task[0] != NONE].unique()
    assert len(places) > 1 and (batch.conversation == 0).sum() > 2 * POCKET.window
    engine = reference_engine(pocket)
    for place in places:
        own = batch.conversation[0] == place
        served = prompt_logits(engine, batch.tokens[0, own].tolist(), chunk=1024)
        assert np.median(position_errors(logits[own].numpy(), served)) <= FP32.median


def test_every_parameter_gets_a_gradient_but_the_zeros_of_the_norms(batches):
    parameters, batch = Parameters(sum(batches.engram_hash.layer_rows), 0, CPU), batches[0]
    tensors = parameters.tensors(torch.float32)
    result = forward(tensors, batch)
    sum(losses(batch, result, draft(tensors, batch, result)).values()).backward()
    gradients = {name: value.grad for name, value in parameters.values.items() if value.requires_grad}
    assert [name for name, gradient in gradients.items() if not (gradient.isfinite().all() and gradient.any())] == []
    assert not any(gradients[name][-POCKET.rope_dim :].any() for name in gradients if kind(name) in UNROTATED_NORMS)


def test_a_batch_depends_only_on_its_seed_and_number(pocket, batches):
    again = Batches(pocket.vocabulary, "test", rows=1)[3]
    assert all(map(torch.equal, batches[3], again))
    assert not torch.equal(batches[4].tokens, again.tokens)


def test_only_replies_are_taught_and_a_copy_points_to_its_origin(pocket, batches):
    text = "<｜User｜>end 407 你<｜Assistant｜></think>407 你<｜end▁of▁sentence｜>"
    fields = batches.encode(Conversation("repetition", text, ["407 你", "end"]), Random(0))
    tokens, decode = fields["tokens"], tokenizer_of(pocket.vocabulary).decode
    taught = tokens[np.flatnonzero(fields["taught"]) + 1]
    assert decode(taught.tolist(), skip_special_tokens=False) == "407 你<｜end▁of▁sentence｜>"
    assert decode(tokens[fields["source"][fields["source"] != NONE]].tolist()) == "407 你<｜Assistant｜>"


def test_a_name_in_a_call_points_to_its_declaration(pocket, batches):
    schema = '{"name": "go", "properties": {"a": {"type": "string"}}, "required": ["a"]}'
    text = f'{schema}<｜User｜>go a<｜Assistant｜></think>a invoke name="go" parameter name="a"<｜end▁of▁sentence｜>'
    source = batches.encode(Conversation("unseen tool", text, [], names=["go", "a"]), Random(0))["source"]
    offsets = tokenizer_of(pocket.vocabulary).encode(text, add_special_tokens=False).offsets
    read = {place for token in source[source != NONE] for place in range(*offsets[token])}
    assert {schema.index("go"), schema.index('"a"') + 1} <= read
    assert max(read) < schema.index("string")


def test_every_plain_token_is_copied_in_training(pocket):
    tokenizer, rng = tokenizer_of(pocket.vocabulary), Dice("test", plain_pieces(pocket.vocabulary))
    passages = [token_repetition(rng).copies[0] for _ in range(3000)]
    copied = {tokenizer.decode([token]) for each in tokenizer.encode_batch(passages) for token in each.ids}
    assert len(rng.pieces) > 800
    assert set(rng.pieces) - copied == set()


def test_a_key_of_the_needle_check_is_one_token(pocket):
    tokenizer = tokenizer_of(pocket.vocabulary)
    assert [key for key in KEYS if len(tokenizer.encode(f" {key}").ids) > 1] == []


def test_the_engine_copies_every_ordinary_sentence(pocket, batches):
    """Each token of a reply is the likeliest after those before it. The sentences take turns to think."""
    batch, engine = ordinary_sentences(batches), reference_engine(pocket)
    talks = [
        (tokens[own], taught[own])
        for tokens, taught, places in zip(batch.tokens, batch.taught, batch.conversation, strict=True)
        for own in (places == place for place in places[taught].unique())
    ]
    assert len(talks) == 2 * len(SENTENCES)
    for number, sentence in enumerate(SENTENCES):
        tokens, taught = talks[2 * number + number % 2]
        likeliest = torch.tensor(prompt_logits(engine, tokens.tolist(), chunk=1024).argmax(-1))
        assert torch.equal(likeliest[taught], tokens.roll(-1)[taught]), sentence


def test_no_source_lies_ahead_or_in_filler(pocket, batches):
    rng = Dice("test", plain_pieces(pocket.vocabulary))
    for fields in (batches.encode(conversation(rng), rng) for _ in range(200)):
        assert (fields["source"] <= np.arange(len(fields["source"]))).all()
        assert not fields["crowding"][fields["source"][fields["source"] != NONE]].any()


@pytest.mark.parametrize(("quantise", "type", "error"), [(iq2_xxs, Type.IQ2_XXS, 0.35), (iq4_nl, Type.IQ4_NL, 0.09)])
def test_gguf_reads_back_what_a_quantiser_wrote(quantise, type, error):
    values = 0.05 * torch.randn((16, 512), generator=torch.Generator().manual_seed(0))
    values[0] = 0
    read = torch.tensor(dequantize(quantise(values).numpy(), type))
    assert (read - values).norm() < error * values.norm()
    assert read[0].abs().max() < 1e-6


def test_a_folder_with_files_is_refused_before_training(tmp_path):
    (tmp_path / "earlier.gguf").touch()
    with pytest.raises(typer.BadParameter, match="is not an empty folder"):
        main(tmp_path)
