"""Finding, opening and reading a drafter, and what is refused."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import quantize

from tests.checkpoint.gguf_files import Tensor, read_gguf, write_gguf
from tests.model.drafter.forms import FORMS
from tests.model.drafter.shards import Entry, read_shard, write_shard
from v41.checkpoint.drafter.discovery import find_drafter
from v41.checkpoint.drafter.files import open_drafter
from v41.checkpoint.drafter.reader import DrafterReader
from v41.checkpoint.synth import RELEASE
from v41.errors import FaultError, InputError
from v41.ops.matrix import Layout, Matrix
from v41.ops.reference.formats import dequantize

FIRST, SECOND = (f"model-000{number}-of-00048.safetensors" for number in (44, 45))


@pytest.fixture
def official(tiny_drafters, tmp_path):
    return shutil.copytree(tiny_drafters["official"], tmp_path / "official")


@pytest.fixture(scope="module")
def gguf_contents(tiny_drafters):
    return read_gguf(tiny_drafters["gguf"])


@pytest.fixture
def edited_gguf(gguf_contents, tmp_path):
    def write(keys=(), tensors=()):
        """Writes the drafter's GGUF with these keys and tensors changed. None removes one."""
        changed = (each | dict(changes) for each, changes in zip(gguf_contents, (keys, tensors), strict=True))
        write_gguf(tmp_path / "dspark.gguf", *({k: v for k, v in each.items() if v is not None} for each in changed))
        return tmp_path / "dspark.gguf"

    return write


def edit_shard(path, changes):
    write_shard(path, {name: entry for name, entry in (read_shard(path) | changes).items() if entry is not None})


def values_of(reader, name):
    stack = reader.slices[name].tensor.shape[:-2]
    blocks = reader.experts(name, range(*stack)) if stack else reader.matrix(name)
    data = torch.from_numpy(blocks.data).flatten(0, -2)
    layout = Layout(blocks.type, len(data), len(reader.slices[name].stored_columns))
    values = dequantize(layout, Matrix.from_blocks(layout, data, data.device).data)
    return values[:, blocks.first_column :][:, : blocks.columns].numpy()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("rank", "world_size", "down_rows"), [(0, 1, True), (1, 2, True), (3, 4, False)])
def test_a_rank_gets_exactly_the_values_that_gguf_reads(
    tiny, tiny_drafters, gguf_contents, form, rank, world_size, down_rows
):
    drafter = open_drafter(tiny_drafters[form], tiny.geometry)
    assert drafter.tensors.keys() == gguf_contents[1].keys()
    with DrafterReader(drafter, rank, world_size, down_rows) as reader:
        for name, part in reader.slices.items():
            whole = np.atleast_2d(gguf_contents[1][name].floats())
            expected = whole[..., part.rows.start : part.rows.stop, part.columns.start : part.columns.stop]
            np.testing.assert_array_equal(values_of(reader, name), expected.reshape(-1, len(part.columns)), name)


@pytest.mark.parametrize("name", ["blk.0.ffn_gate_shexp.weight", "blk.1.ffn_down_exps.weight"])
def test_a_slice_may_start_inside_a_tile_of_scales(tiny, tiny_drafters, gguf_contents, name):
    with DrafterReader(open_drafter(tiny_drafters["official"], tiny.geometry), 0, 1) as reader:
        reader.slices[name] = replace(reader.slices[name], rows=range(24, 72), columns=range(40, 104))
        expected = gguf_contents[1][name].floats()[..., 24:72, 40:104]
        np.testing.assert_array_equal(values_of(reader, name), expected.reshape(-1, 64))


def test_the_bf16_variant_of_the_gguf(tiny, edited_gguf, gguf_contents):
    wide = {
        name: Tensor(Type.BF16, tensor.shape, quantize(tensor.floats(), Type.BF16).tobytes())
        for name, tensor in gguf_contents[1].items()
        if tensor.type == Type.Q8_0
    }
    with DrafterReader(open_drafter(edited_gguf(tensors=wide), tiny.geometry), 0, 1) as reader:
        assert reader.matrix("fc.weight").type == Type.BF16
        np.testing.assert_array_equal(values_of(reader, "fc.weight"), gguf_contents[1]["fc.weight"].floats())


def test_every_way_to_name_a_drafter_gives_the_same_one(tiny, tiny_drafters, official):
    drafters = [open_drafter(path, tiny.geometry) for path in (tiny_drafters["official"], official, official / SECOND)]
    assert len({drafter.identity for drafter in drafters}) == 1
    assert drafters[2].files == (official / FIRST, official / SECOND)
    gguf = open_drafter(tiny_drafters["gguf"].parent, tiny.geometry)
    assert gguf.files == (tiny_drafters["gguf"],)
    assert gguf.identity != drafters[0].identity
    geometry = gguf.geometry
    assert geometry == drafters[0].geometry
    assert (geometry.block, geometry.noise_token, geometry.tap_layers, geometry.markov_rank) == (5, 505, (4, 5, 6), 256)
    assert (geometry.stages.layers, geometry.stages.experts, geometry.stages.experts_per_token) == (2, 4, 3)


def test_other_weights_under_the_same_headers_are_another_identity(tiny, official):
    before, name = open_drafter(official, tiny.geometry).identity, "mtp.1.attn.wq_b.weight"
    entry = read_shard(official / SECOND)[name]
    edit_shard(official / SECOND, {name: replace(entry, data=entry.data[::-1])})
    assert open_drafter(official, tiny.geometry).identity != before


def test_the_shards_need_no_config(tiny, official):
    with_config = open_drafter(official, tiny.geometry).geometry
    (official / "config.json").unlink()
    assert open_drafter(official, tiny.geometry, tiny.vocabulary).geometry == with_config
    with pytest.raises(InputError, match="noise token is unknown"):
        open_drafter(official, tiny.geometry)


def test_links_to_the_shards_with_a_config_that_counts_only_the_stages(tiny, official, tmp_path):
    """As 1Cat-vLLM prepares its drafter."""
    for name in (FIRST, SECOND):
        (tmp_path / name).symlink_to(official / name)
    config = json.loads((official / "config.json").read_text())["text_config"] | {"num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert open_drafter(tmp_path, tiny.geometry).identity == open_drafter(official, tiny.geometry).identity


def test_the_rest_of_the_official_model_may_lie_beside_the_shards(tiny, official):
    write_shard(official / "model-00001-of-00048.safetensors", {"embed.weight": Entry("BF16", (512, 256))})
    (official / "model-00002-of-00048.safetensors").write_bytes(b"half a download")
    assert len(open_drafter(official, tiny.geometry).files) == 2


@pytest.mark.parametrize(
    ("names", "found"),
    [
        ([], None),
        (["dspark-Q8_0.gguf"], "dspark-Q8_0.gguf"),
        (["DSpark-BF16.gguf", "DSpark-Q8_0.gguf", FIRST], "DSpark-Q8_0.gguf"),
        ([FIRST, "a/dspark.gguf"], "."),
        (["a/notes.txt", f"b/{SECOND}"], "b"),
        (["a/b/dspark.gguf", ".hidden/dspark.gguf", ".dspark.gguf.partial", "goldens.safetensors"], None),
        (["Draft-00002-of-00002.gguf", "Engram.gguf"], None),
    ],
)
def test_a_drafter_is_found_beside_the_model(tmp_path, names, found):
    for name in ["Draft-00001-of-00002.gguf", *names]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert (
        find_drafter(tmp_path) == find_drafter(tmp_path / "Draft-00001-of-00002.gguf") == (found and tmp_path / found)
    )


def test_shards_of_other_names_are_told_by_their_tensors(tiny, tiny_dir, official, tmp_path):
    for number, name in enumerate((FIRST, SECOND)):
        (official / name).rename(official / f"part{number}.safetensors")
    assert len(open_drafter(find_drafter(tmp_path), tiny.geometry).files) == 2
    write_shard(official / "part0.safetensors", {"mtp.0.fc.weight": Entry("BF16", (8, 8))})
    assert find_drafter(tmp_path) is None
    assert find_drafter(tiny_dir) is None


def refusal(path, geometry):
    with pytest.raises(InputError) as error:
        open_drafter(path, geometry)
    return str(error.value)


def test_what_is_no_drafter(tiny, tiny_dir, tmp_path):
    (tmp_path / "link.gguf").symlink_to(tmp_path / "gone")
    (tmp_path / "page.safetensors").write_text("<html>Not found</html>")
    for path, cause in {
        tmp_path / "nothing": "does not exist",
        tmp_path / "link.gguf": "is a broken link",
        tmp_path / "page.safetensors": "is not a safetensors file",
        tiny_dir: "holds no drafter",
        tiny_dir / "goldens.safetensors": "is not a DSpark drafter",
        tiny_dir / "config.json": "is not a GGUF file",
        tiny.path: "the model itself, not its drafter",
    }.items():
        assert str(path) in (message := refusal(path, tiny.geometry))
        assert cause in message


@pytest.mark.parametrize("form", FORMS)
def test_the_drafter_of_another_model(tiny, tiny_drafters, form):
    for model in (RELEASE, replace(tiny.geometry, expert_width=512), replace(tiny.geometry, rope_theta=5e4)):
        assert "does not fit this model" in refusal(tiny_drafters[form], model)


@pytest.mark.parametrize("size", [0, 5, 3000, 3_000_000])
def test_a_truncated_file(tiny, official, edited_gguf, size):
    for path in (official / SECOND, edited_gguf()):
        os.truncate(path, size)
        assert f"{path} is truncated" in refusal(path.parent, tiny.geometry)


def test_a_file_that_is_cut_short_after_it_was_opened(tiny, official):
    with DrafterReader(open_drafter(official, tiny.geometry), 0, 1) as reader:
        os.truncate(official / FIRST, 100_000)
        with pytest.raises(FaultError, match=r"cannot read mtp\.0\.main_proj\.scale from .*cut short"):
            reader.matrix("fc.weight")


@pytest.mark.parametrize(("name", "lacking"), [(FIRST, "mtp.0.main_proj"), (SECOND, "mtp.0.markov_head")])
def test_a_missing_shard(tiny, official, name, lacking):
    (official / name).unlink()
    message = refusal(official, tiny.geometry)
    assert f"lacks {lacking}" in message
    assert name in message


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"mtp.1.ffn.experts.3.w2.scale": None}, "lacks mtp.1.ffn.experts.3.w2.scale"),
        ({"mtp.1.attn.wkv.scale": Entry("F8_E8M0", (4, 2))}, "has the shape [4, 2], not [16, 8]"),
        ({"mtp.1.attn.wkv.scale": Entry("F32", (16, 8))}, "is F32; v41 reads it as F8_E8M0"),
        ({"mtp.1.ffn.experts.0.w1.weight": Entry("F8_E4M3", (768, 256))}, "is F8_E4M3; v41 reads it as I8"),
        ({"mtp.1.norm.weight": Entry("BF16", (256,), b"short")}, "is damaged: the 5 bytes of mtp.1.norm.weight"),
        ({"mtp.1.markov_head.head.weight": Entry("BF16", ())}, "which is no matrix"),
        ({"mtp.0.main_norm.weight": Entry("BF16", (256,))}, "is in both"),
    ],
)
def test_wrong_shards(tiny, official, changes, cause):
    edit_shard(official / SECOND, changes)
    assert cause in refusal(official, tiny.geometry)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("{", "is not JSON"),
        ("[]", "is not a model's configuration"),
        (json.dumps({"dspark_noise_token_id": 512}), "dspark_noise_token_id is 512"),
        (json.dumps({"dspark_noise_token_id": 5, "dspark_target_layer_ids": "456"}), "different layers of the model"),
    ],
)
def test_a_wrong_config(tiny, official, config, cause):
    (official / "config.json").write_text(config)
    assert cause in refusal(official, tiny.geometry)


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"dflash.hyper_connection.single_pass": None}, {}, "the drafter of another model"),
        ({"dflash.block_size": 7}, {}, "block_size is 7, and v41 needs an integer from 1 to 5"),
        ({"dflash.target_layers": [5, 6, 7]}, {}, "different layers of the model, which has 7"),
        ({"dflash.expert_used_count": 5}, {}, "expert_used_count is 5"),
        ({"dflash.swiglu_clamp_exp": [10.0, 7.0]}, {}, "swiglu_clamp_exp is (10.0, 7.0)"),
        ({"tokenizer.ggml.mask_token_id": None}, {}, "lacks the key tokenizer.ggml.mask_token_id"),
        ({}, {"conf_proj.weight": None}, "lacks conf_proj.weight"),
        ({}, {"markov_w2.weight": None}, "lacks markov_w2.weight"),
        ({}, {"markov_w1.weight": Tensor(Type.F16, (512, 256))}, "is F16; v41 reads it as BF16"),
        ({}, {"fc.weight": Tensor(Type.MXFP4, (256, 768))}, "is MXFP4; v41 reads it as"),
        ({}, {"blk.1.ffn_up_exps.weight": Tensor(Type.Q8_0, (4, 768, 256))}, "must agree"),
    ],
)
def test_a_wrong_gguf(tiny, edited_gguf, keys, tensors, cause):
    assert cause in refusal(edited_gguf(keys, tensors), tiny.geometry)
