import pytest

from tests.conformance_rule import load_goldens
from v41.checkpoint.files import open_checkpoint


@pytest.fixture(scope="session")
def tiny(tiny_dir):
    return open_checkpoint(tiny_dir)


@pytest.fixture(scope="session")
def goldens(tiny_dir):
    return load_goldens(tiny_dir)


@pytest.fixture(scope="session")
def synth(synth_dir):
    return open_checkpoint(synth_dir)
