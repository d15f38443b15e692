"""The conformance drafter in both forms, for any test folder."""

import tarfile

import pytest

FORMS = ("official", "gguf")


@pytest.fixture(scope="session")
def tiny_drafters(tiny_dir, tmp_path_factory):
    """The path of each of FORMS: a folder of shards, and a file."""
    folder = tmp_path_factory.mktemp("tiny-drafters")
    with tarfile.open(tiny_dir / "dspark.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return {"official": folder / "dspark", "gguf": folder / "dspark-Tiny-Q8_0.gguf"}
