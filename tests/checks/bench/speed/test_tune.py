"""Tilings give the same bits; `v41 bench tune` keeps the fastest, and the next start finds it."""

import json
from dataclasses import replace

import pytest
from gguf import GGMLQuantizationType as Type
from typer.testing import CliRunner

from tests.ops.rigs import KernelRig
from tests.shim.launcher import ShimLauncher
from v41.checks.bench import tune as tuning
from v41.checks.bench.tune import RELEASE_TRIALS, Trials, tune
from v41.checks.selftest.ops import gpu
from v41.checks.selftest.ops.table.experts import ExpertsDown, ExpertsUp, Picks, TileDown
from v41.checks.selftest.ops.table.matrices import Linear
from v41.cli.main import app
from v41.errors import FaultError
from v41.ops.cuda.tiling import Tiling, store_tiling, tuned_tiling
from v41.ops.toolchain.launcher import DryLauncher

EXPERTS = {"type": Type.IQ2_XXS, "shape": (256, 256), "picks_of": (2, 4), "picks": Picks.SAME}
SMALL_CASES = {
    "deep_blocks": [Linear(type=Type.Q5_K, shape=(40, 1280), tokens=6)],
    "wide_blocks": [Linear(type=Type.Q5_K, shape=(40, 512), tokens=41)],
    "small_tile_blocks": [Linear(type=Type.Q5_K, shape=(40, 256), tokens=130)],
    "thin_expert_blocks": [TileDown(**EXPERTS, tokens=19)],
    "picks_at_once": [ExpertsUp(**EXPERTS, tokens=5), ExpertsDown(**EXPERTS, tokens=5)],
}


class Card(KernelRig):
    """A fake card with one multiprocessor, on which a replay takes the time that `cost` gives for the tiling."""

    cache_bytes = 1

    def __init__(self, cost=lambda tiling: 1.0):
        super().__init__(ShimLauncher())
        self.launcher.multiprocessors = 1
        self.cost = cost

    def seconds(self, replay, samples):
        return [self.cost(self.tiling)] * samples


def two_candidates(field):
    candidates = RELEASE_TRIALS[field].candidates
    return {field: Trials((candidates[0], candidates[-1]), SMALL_CASES[field])}


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setattr("v41.ops.cuda.tiling.cache_dir", lambda: tmp_path)
    return tmp_path


def test_every_field_is_tuned():
    assert RELEASE_TRIALS.keys() == Tiling.model_fields.keys()


@pytest.mark.parametrize(
    ("field", "kernels"),
    [("deep_blocks", 2), ("wide_blocks", 2), ("small_tile_blocks", 2), ("thin_expert_blocks", 1), ("picks_at_once", 2)],
)
def test_the_candidates_give_the_same_bits(field, kernels):
    rig = Card()
    rig.launcher.multiprocessors = 1 if "expert" in field else 2
    (choice,) = tune(rig, two_candidates(field))
    assert (choice.other_bits, choice.chosen) == ([], choice.default)
    assert sum("gem" in name for name in rig.launched) >= kernels


def test_a_candidate_with_other_bits_loses_however_fast():
    class Faulty(Card):
        def ops(self, geometry, workspace):
            return super().ops(replace(geometry, swiglu_limit=self.tiling.picks_at_once / 10), workspace)

    (choice,) = tune(Faulty(lambda tiling: tiling.picks_at_once), two_candidates("picks_at_once"))
    assert (choice.other_bits, choice.chosen) == ([1], 3)


@pytest.mark.parametrize(("time", "chosen"), [(0.99, 2), (0.9, 0)])
def test_the_command_stores_a_clear_winner(time, chosen, monkeypatch, own_cache):
    rig = Card(lambda tiling: time if tiling.deep_blocks == 0 else 1.0)
    monkeypatch.setattr(gpu, "visible_rigs", lambda: iter([rig]))
    monkeypatch.setattr(tuning, "RELEASE_TRIALS", two_candidates("deep_blocks"))
    assert CliRunner().invoke(app, ["bench", "tune", "--dry-run"]).exit_code == 0
    assert tuned_tiling(rig.launcher) is None

    report = json.loads(CliRunner().invoke(app, ["bench", "tune", "--json"]).stdout)
    assert report["choices"][0]["relative_times"]["0"] == pytest.approx(time)
    assert tuned_tiling(rig.launcher) == Tiling(deep_blocks=chosen)


def test_a_tiling_is_only_for_its_card_and_its_kernels(own_cache):
    launcher, other_card = DryLauncher(), DryLauncher()
    other_card.card = "H200"
    store_tiling(launcher, Tiling(deep_blocks=4))
    fewer_kernels = DryLauncher({"activate": launcher.kernels["activate"]})
    assert tuned_tiling(launcher) == Tiling(deep_blocks=4)
    assert tuned_tiling(other_card) is tuned_tiling(fewer_kernels) is None


@pytest.mark.parametrize("damage", [lambda text: text[:20], lambda text: text.replace('once": 3', 'once": 4')])
def test_a_damaged_tiling_is_named_and_ignored(damage, own_cache, caplog):
    launcher = DryLauncher()
    path = store_tiling(launcher, Tiling())
    path.write_text(damage(path.read_text()))
    assert tuned_tiling(launcher) is None
    assert f"Ignoring {path}" in caplog.text


def test_an_unwritable_cache_is_named(own_cache):
    (own_cache / "tiling").touch()
    with pytest.raises(FaultError, match=r"cannot write .*V41_CACHE_DIR"):
        store_tiling(DryLauncher(), Tiling())
