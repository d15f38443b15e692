"""An engine follows the plan that was fitted to the cards, and not the one that it was given."""

from contextlib import closing
from functools import partial

import pytest

from tests.engine.engines import ALONE, plan_for
from v41.checks.dummy.engine import DummyEngine, engram_buckets
from v41.checks.dummy.weights import engram_stand_in
from v41.engine.engine import Engine
from v41.memory.experts.placement import NOWHERE
from v41.settings.switches import Switches


@pytest.fixture
def assert_follows_the_fit(synth, monkeypatch):
    def check(module, load):
        given, fitted = (plan_for(synth, ALONE, False, 16, 256, offload, Switches()) for offload in (0, 0.5))
        monkeypatch.setattr(f"{module}.fit_to_cards", lambda plan, checkpoint, group: fitted)
        with closing(load(synth, ALONE, given, Switches())) as engine:
            resident = (engine.experts.placement.gpu_offsets != NOWHERE).mean()
            assert resident == pytest.approx(fitted.ranks[0].store.resident_fraction)
            assert resident < given.ranks[0].store.resident_fraction
            assert engine.plan is fitted

    return check


def test_the_real_engine(assert_follows_the_fit):
    assert_follows_the_fit("v41.engine.engine", Engine.load)


def test_the_dummy(assert_follows_the_fit, synth, tmp_path, monkeypatch):
    monkeypatch.setattr("v41.checks.dummy.routing.EARLIER_ROUNDS", 20)
    with engram_stand_in(synth, tmp_path, engram_buckets(synth)) as engram:
        assert_follows_the_fit("v41.checks.dummy.engine", partial(DummyEngine, engram=engram))
