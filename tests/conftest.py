"""Checkpoints for every test folder."""

import logging
from pathlib import Path

import pytest

from tests.checkpoint.layout_b import complete_layout_b
from tests.conformance_rule import load_goldens
from tests.data_files import TINY_DIR
from tests.model.drafter.forms import tiny_drafters  # noqa: F401 (a fixture)
from tests.vision import seeing_dirs  # noqa: F401 (a fixture)
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.synth import TINY, write_checkpoint

REPOSITORY = Path(__file__).resolve().parent.parent


@pytest.fixture(autouse=True)
def warnings_reach_caplog():
    """A library that vLLM's app imports raises the root logger's level, for all later tests of the process."""
    logging.getLogger().setLevel(logging.WARNING)


@pytest.fixture(scope="session")
def tiny_dir():
    """The conformance checkpoint in layout A, beside its golden outputs."""
    return TINY_DIR


@pytest.fixture(scope="session")
def tiny_layout_b(tiny_dir, tmp_path_factory):
    """The same model in layout B."""
    return complete_layout_b(tiny_dir, tmp_path_factory.mktemp("tiny-layout-b"))


@pytest.fixture(scope="session")
def synth_dir(tmp_path_factory):
    """A random checkpoint of the tiny geometry."""
    return write_checkpoint(tmp_path_factory.mktemp("synth"), TINY).parent


@pytest.fixture(scope="session")
def tiny(tiny_dir):
    return open_checkpoint(tiny_dir)


@pytest.fixture(scope="session")
def goldens(tiny_dir):
    return load_goldens(tiny_dir)


@pytest.fixture(scope="session")
def synth(synth_dir):
    return open_checkpoint(synth_dir)
