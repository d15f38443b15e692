"""What the ranks must agree on when they choose their backend."""

import logging

import pytest
import torch

from v41.comm.group import LoopbackGroup
from v41.engine.backend import for_cards
from v41.ops.toolchain.launcher import DryLauncher
from v41.settings.switches import Switches


@pytest.mark.parametrize(
    ("card", "multiprocessors", "alike"), [("V100", 80, True), ("V100S", 80, False), ("V100", 72, False)]
)
def test_cublas_runs_only_on_cards_that_are_alike(card, multiprocessors, alike, caplog):
    group, launcher, shown = LoopbackGroup(torch.device("cpu"), 0, 2), DryLauncher({}), []
    group.exchange = lambda values: shown.append(values) or shown
    launcher.card, launcher.multiprocessors = card, multiprocessors
    for_cards(Switches(), group, launcher)  # the other rank shows its card

    launcher.card, launcher.multiprocessors = "V100", 80
    with caplog.at_level(logging.INFO, "v41"):
        assert for_cards(Switches(), group, launcher) == Switches(cublas=alike)
    assert ("different models" in caplog.text) != alike
