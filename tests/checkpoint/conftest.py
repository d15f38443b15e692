import os
import shutil

import pytest

from tests.checkpoint.editable import Editable
from tests.checkpoint.release import write_release
from v41.checkpoint.drafter.official_tensors import SHARD_NAMES
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.synth import TINY, write_checkpoint
from v41.checkpoint.synth.drafter import drafter_for, plan_drafter
from v41.checkpoint.synth.writer import write_files


@pytest.fixture(scope="session")
def synth_layouts(synth_dir, tmp_path_factory):
    """The folder of the synthetic tiny model in each layout."""
    return {"A": write_checkpoint(tmp_path_factory.mktemp("synth-a"), TINY, layout="A").parent, "B": synth_dir}


@pytest.fixture(scope="session")
def originals(synth_layouts):
    return {layout: Editable.read(folder) for layout, folder in synth_layouts.items()}


@pytest.fixture
def editable(originals, tmp_path):
    """Gives a copy of a layout's headers to change, in a folder whose parent holds nothing else."""
    return lambda layout: originals[layout].copy(tmp_path / "model")


@pytest.fixture(scope="session")
def releases(tmp_path_factory):
    """The release in each layout, opened from sparse files."""
    return {
        layout: open_checkpoint(write_release(tmp_path_factory.mktemp(f"release-{layout}"), layout)) for layout in "AB"
    }


@pytest.fixture(scope="session")
def small_source(synth_layouts, tmp_path_factory):
    """Files for `small_releases`. The official drafter's are noise, and the converted one is real."""
    source = tmp_path_factory.mktemp("source")
    for layout, folder in synth_layouts.items():
        shutil.copytree(folder, source / layout, ignore=shutil.ignore_patterns("dspark*"))
    write_files(source / "drafter", [plan_drafter(drafter_for(TINY))])
    for name in SHARD_NAMES:
        (source / "drafter" / name).write_bytes(os.urandom(5000))
    return source
