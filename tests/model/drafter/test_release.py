"""Both forms at the release's size, as sparse files made from the published lists of tensors."""

from types import SimpleNamespace

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tests.checkpoint.release import write_release_drafter
from tests.model.drafter.driver import residual_of
from tests.model.drafter.forms import FORMS
from tests.model.drafter.shards import Entry, write_shard
from v41.checkpoint.drafter.discovery import find_drafter
from v41.checkpoint.drafter.files import open_drafter
from v41.checkpoint.drafter.reader import DrafterReader
from v41.checkpoint.drafter.release import release_drafter
from v41.checkpoint.slices import share
from v41.checkpoint.synth import RELEASE
from v41.comm.group import LoopbackGroup
from v41.engine.plan.allowances import decode_message_bytes
from v41.model.drafter_loading import DrafterSource, place_drafter
from v41.model.weights import ModelWeights
from v41.ops.cuda.backend import CudaOps, check_geometry
from v41.ops.matrix import Layout, Matrix
from v41.ops.operands import SEQUENCE_ROWS, Draws, Rows
from v41.ops.sampling import Anchors
from v41.ops.toolchain.launcher import DryLauncher
from v41.ops.workspace import StackWorkspace
from v41.settings.switches import Switches

META = torch.device("meta")
GGUF_BYTES = 7_976_914_240
SHARD_BYTES = {44: 2_652_728_736, 45: 2_573_998_176, 46: 2_706_402_896}


def official_stage(stage):
    def fp8(name, rows, columns):
        return {
            f"{name}.weight": Entry("F8_E4M3", (rows, columns)),
            f"{name}.scale": Entry("F8_E8M0", (rows // 32, columns // 32)),
        }

    def bf16(name, *shape):
        return {f"{name}.weight": Entry("BF16", shape)}

    entries = fp8("attn.wq_a", 1280, 5120) | fp8("attn.wq_b", 32768, 1280) | fp8("attn.wkv", 512, 5120)
    entries |= fp8("attn.wo_a", 8192, 4096) | fp8("attn.wo_b", 5120, 8192) | bf16("ffn.gate", 128, 5120)
    entries |= bf16("attn_norm", 5120) | bf16("ffn_norm", 5120) | bf16("attn.q_norm", 1280) | bf16("attn.kv_norm", 512)
    floats = {"attn.attn_sink": (64,), "ffn.gate.bias": (128,), "ffn.gate.bias_vl": (128,)}
    for at in ("attn", "ffn"):
        floats |= {f"hc_{at}_fn": (24, 20480), f"hc_{at}_base": (24,), f"hc_{at}_scale": (3,)}
    entries |= {name: Entry("F32", shape) for name, shape in floats.items()}
    for matrix, (rows, columns) in {"w1": (2304, 5120), "w2": (5120, 2304), "w3": (2304, 5120)}.items():
        entries |= fp8(f"ffn.shared_experts.{matrix}", rows, columns)
        for expert in range(128):
            entries[f"ffn.experts.{expert}.{matrix}.weight"] = Entry("I8", (rows, columns // 2))
            entries[f"ffn.experts.{expert}.{matrix}.scale"] = Entry("F8_E8M0", (rows, columns // 32))
    if stage == 0:
        entries |= fp8("main_proj", 5120, 15360) | bf16("main_norm", 5120)
    if stage == 2:
        entries |= bf16("norm", 5120) | bf16("confidence_head.proj", 1, 5376)
        entries |= bf16("markov_head.embed", 129280, 256) | bf16("markov_head.head", 129280, 256)
    return {f"mtp.{stage}.{name}": entry for name, entry in entries.items()}


@pytest.fixture(scope="module")
def drafters(tmp_path_factory):
    """The drafter in each form. The official shards have no config.json, as `v41 fetch` leaves them."""
    folders = {form: tmp_path_factory.mktemp(form) for form in FORMS}
    for stage, number in enumerate(SHARD_BYTES):
        write_shard(folders["official"] / f"model-{number:05d}-of-00048.safetensors", official_stage(stage))
    write_release_drafter(folders["gguf"])
    return {form: open_drafter(find_drafter(folder), RELEASE) for form, folder in folders.items()}


def test_the_sparse_files_have_the_published_sizes_but_for_their_headers(drafters):
    assert sum(len(official_stage(stage)) for stage in range(3)) == 2401
    for path, size in zip(drafters["official"].files, SHARD_BYTES.values(), strict=True):
        assert abs(path.stat().st_size - size) < 2000
    assert 0 < GGUF_BYTES - drafters["gguf"].path.stat().st_size < 6_000_000  # the tokenizer


def test_the_drafter_without_files_is_the_published_one(drafters):
    def table(drafter):
        return {name: (tensor.type, tensor.shape, tensor.nbytes) for name, tensor in drafter.tensors.items()}

    assert table(release_drafter()) == table(drafters["gguf"])
    assert len(release_drafter().tensors) == 78
    assert release_drafter().geometry == drafters["gguf"].geometry == drafters["official"].geometry
    assert release_drafter().identity
    check_geometry(release_drafter().geometry.stages, down_parts=8)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("down_rows", "shape"), [(True, (640, 9 * 8 * 17)), (False, (5120, 9 * 17))])
def test_the_last_rank_reads_the_end_of_the_files(drafters, form, down_rows, shape):
    with DrafterReader(drafters[form], 7, 8, down_rows=down_rows) as reader:
        assert reader.experts("blk.2.ffn_down_exps.weight", range(127, 128)).data.shape == (1, *shape)
        assert reader.matrix("blk.2.attn_output_b.weight").columns == 1024
        assert reader.matrix("markov_w2.weight").data.shape == (16160, 512)


class MessageSizes(LoopbackGroup):
    largest = 0

    def all_reduce(self, x):
        self.largest = max(self.largest, x.nbytes)
        return x

    def gather_columns(self, x, workspace):
        return super().gather_columns(self.all_reduce(x), workspace)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("world_size", "down_rows"), [(1, True), (2, True), (4, True), (4, False), (8, False)])
def test_a_round_fits_the_kernels_and_the_peer_messages(drafters, form, world_size, down_rows):
    group, workspace = MessageSizes(META, world_size - 1, world_size), StackWorkspace()
    workspace.begin_pass(torch.empty(16 << 20, dtype=torch.uint8, device=META))
    vocabulary = share(RELEASE.vocab_size, group.rank, world_size)
    layout = Layout(Type.Q5_K, len(vocabulary), RELEASE.hidden_size)
    table = Matrix(layout, torch.empty(layout.nbytes, dtype=torch.uint8, device=META), range(layout.columns))
    target = SimpleNamespace(
        weights=ModelWeights(vocabulary, table, (), None, table),
        ops=CudaOps(RELEASE, DryLauncher(), workspace),
        group=group,
        kv=SimpleNamespace(slots=1),
    )
    source = DrafterSource(drafters[form].geometry, DrafterReader(drafters[form], group.rank, world_size, down_rows))
    drafter, _ = place_drafter(source, target, Switches(down_rows=down_rows), META)
    stored = sum(tensor.nbytes for tensor in drafters[form].tensors.values())
    assert stored / world_size < drafter.nbytes < stored / world_size + 55e6  # what every rank holds whole

    rows = torch.empty(SEQUENCE_ROWS, dtype=torch.int32, device=META)
    copies = torch.empty(SEQUENCE_ROWS, 4, RELEASE.hidden_size, device=META)
    taps = drafter.taps(SEQUENCE_ROWS)
    for layer in range(RELEASE.layers):
        taps(layer, residual_of(drafter, copies))
    drafter.write_kv(taps, Rows(rows, rows, RELEASE.context_length))
    drafts = drafter.draft(Anchors(rows[:1], rows[:1], rows[:1]), Draws(rows[:1].long(), rows[:1].float()))
    assert drafts.logits.shape == (5, len(vocabulary))
    assert 0 < group.largest <= decode_message_bytes(RELEASE, world_size)
