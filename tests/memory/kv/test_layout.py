"""The bytes of pages and snapshots, as docs/memory.md gives them. Stored conversations depend on every line here."""

from dataclasses import replace

import pytest
import torch

from tests.engine.engines import ALONE, CPU, engine_on, plan_for, random_tokens
from v41.checkpoint.drafter.discovery import find_drafter
from v41.checkpoint.drafter.files import open_drafter
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.synth import RELEASE, TINY, write_checkpoint
from v41.checkpoint.synth.drafter import RELEASE_DRAFTER
from v41.engine.kv_slots import least_pool
from v41.engine.plan.footprint import META
from v41.memory.host_buffer import shared_pool
from v41.memory.kv.pages import map_pool
from v41.memory.kv.store import KvStore
from v41.ops.operands import Rounding
from v41.ops.reference.backend import ReferenceOps
from v41.ops.reference.packing import values_of
from v41.settings.switches import Switches

LENGTH, WINDOW = 21, 8


@pytest.mark.parametrize(
    ("packed", "expected"), [(True, (227_840, 25, "2028d69966a3900c")), (False, (819_200, 7, "b0107cf535d495af"))]
)
def test_the_releases_pool_keeps_its_signature(packed, expected):
    target = KvStore(RELEASE, 1000, Switches(packed_kv=packed), META, torch.float32)
    plan = least_pool([target, KvStore.windows_only(RELEASE_DRAFTER.stages, META)], prefix_cache=True)
    assert (plan.page_bytes, plan.snapshot_pages, plan.signature) == expected


@pytest.mark.parametrize(("rounding", "code_bytes", "two"), [(Rounding.LATENT, 8, 0x40), (Rounding.INDEX, 16, 0x80)])
def test_a_packed_row_is_its_codes_and_then_its_scales(rounding, code_bytes, two):
    row = torch.tensor([*bytes.fromhex("1032547698badcfe").ljust(code_bytes, b"\0"), two], dtype=torch.uint8)
    sizes = [0, 1, 2, 3, 4, 6, 8, 12]
    assert values_of(row, rounding)[:16].tolist() == [*sizes, *(-size for size in sizes)]


def as_bytes(parts):
    return torch.cat([part.contiguous().flatten().view(torch.uint8) for part in parts])


def saved_windows(store):
    reach = WINDOW - 1
    positions = sorted(range(LENGTH - reach, LENGTH), key=lambda position: position % reach)
    return store.windows.rings[:, 0, positions]


def test_pages_and_snapshots_keep_their_order(tmp_path):
    checkpoint = open_checkpoint(write_checkpoint(tmp_path, replace(TINY, window=WINDOW), drafter=True))
    geometry, switches = checkpoint.geometry, Switches()
    drafter = open_drafter(find_drafter(checkpoint.path), geometry, checkpoint.vocabulary)
    plan = plan_for(checkpoint, ALONE, False, LENGTH, 256, 0, switches, drafter).pool
    with shared_pool(plan.nbytes) as path:
        engine = engine_on(ReferenceOps(geometry, CPU), checkpoint, ALONE, LENGTH, 256, 0, switches, drafter, path)
        pool = map_pool(path, plan)
    engine.prefill(random_tokens(checkpoint, LENGTH), 0, LENGTH, 0)
    engine.save_snapshot(LENGTH, range(1, 1 + plan.snapshot_pages))

    sources = [engine.model.kv.global_rows.sources[layer] for layer in geometry.kv_source_layers]
    assert all(source.latents.any() and source.keys.any() for source in sources)
    assert torch.equal(pool[0], as_bytes(rows for source in sources for rows in (source.latents, source.keys)))

    waiting = [each.waiting[0, (LENGTH - 1) % each.waiting.shape[1]] for each in sources if each.ratio == 2]
    snapshot = as_bytes([saved_windows(engine.model.kv), *waiting, saved_windows(engine.drafter.kv)])
    saved = pool[1 : 1 + plan.snapshot_pages].flatten()
    assert torch.equal(saved[: len(snapshot)], snapshot)
    assert not saved[len(snapshot) :].any()
    engine.close()
