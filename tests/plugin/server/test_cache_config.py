"""Which settings give stored conversations another identity."""

import os
import re
from dataclasses import replace
from types import SimpleNamespace

from tests.engine.prefix.driver import MAKER
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.pocket import POCKET_FOLDER
from v41.engine.prefix import identity
from v41.engine.prefix.identity import SUSPECT_SWITCHES, unrecorded_identity
from v41.memory.kv.pages import PoolPlan
from v41.plugin.launcher.cache_config import cache_config, maker_of
from v41.settings.serve import ServeSettings

POOL = PoolPlan(1024, 100, 10, 3, "packed")


def settings(**changes):
    return ServeSettings(**{"model": "m", "device": "cuda", "tp": 4, "max_model_len": 64, "state_dir": "s"} | changes)


def test_each_suspect_has_an_identity_of_its_own_and_tuning_has_none(synth, monkeypatch):
    def identity_of(offload=0.4, pool=POOL, drafter=None, **changes):
        return maker_of(settings(**changes), SimpleNamespace(offload=offload, pool=pool), synth, drafter).identity

    monkeypatch.delenv("NCCL_P2P_DISABLE", raising=False)
    usual = identity_of()
    tuning = {"max_model_len": 99, "chunk": 7, "max_num_seqs": 4, "switches": {"spin_waits": 0, "engram_readers": 1}}
    assert identity_of(0.3, replace(POOL, pages=200, sequence_pages=20), **tuning) == usual
    others = [identity_of(switches={name: 0}) for name in SUSPECT_SWITCHES]
    others += [identity_of(device="cpu"), identity_of(tp=1), identity_of(offload=0), identity_of(one_at_a_time=True)]
    others += [
        identity_of(pool=replace(POOL, signature="FP16")),
        identity_of(drafter=SimpleNamespace(identity="a", files=())),
    ]
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    others.append(identity_of())
    assert len({usual, *others}) == 1 + len(others)


def test_the_suspects_are_those_of_the_handoff(pytestconfig):
    rows = re.findall(r"^\|.*", (pytestconfig.rootpath / "HANDOFF.md").read_text(), re.MULTILINE)
    named = {name.lower() for name in re.findall(r"VLLM_V41_(\w+)=0", "\n".join(rows))}
    assert named - {"session_prefix"} == set(SUSPECT_SWITCHES)  # without that one, nothing is reused at all


def test_identities_are_the_same_in_every_release(tmp_path):
    (path := tmp_path / "shard").write_bytes(bytes(range(256)) * 64)
    os.utime(path, (0, 1000))
    assert unrecorded_identity([path], POOL) == "2495df2b2af4838e46b0973af7d9a273"
    assert MAKER.model_copy(update={"name": "renamed"}).identity == "6dcf18738f717d78ff530ab239d87811"


def test_a_release_can_retire_all_earlier_state(synth, monkeypatch):
    def options():
        disk = cache_config(settings(), SimpleNamespace(offload=0, pool=POOL), synth, None, True).disk
        return disk.maker.identity, disk.unrecorded_identity

    before = options()
    for module in ("v41.engine.prefix.identity", "v41.plugin.launcher.cache_config"):
        monkeypatch.setattr(f"{module}.RESULTS_VERSION", identity.RESULTS_VERSION + 1)
    after = options()
    assert (after[0] != before[0], after[1]) == (True, None)


def test_the_demo_takes_along_what_it_stored_beside_the_real_model(tmp_path):
    pocket = open_checkpoint(POCKET_FOLDER)
    ours, theirs = f"{unrecorded_identity(pocket.files, POOL)[:8]}-a.kv", "01234567-a.kv"
    (tmp_path / "snapshots").mkdir()
    for name in (ours, theirs):
        (tmp_path / "snapshots" / name).touch()
    demo = settings(model=POCKET_FOLDER, state_dir=tmp_path / "demo")
    cache_config(demo, SimpleNamespace(offload=0, pool=POOL), pocket, None, True)
    found = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.kv")}
    assert found == {f"demo/snapshots/{ours}", f"snapshots/{theirs}"}
