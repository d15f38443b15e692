import importlib.metadata
import os
import shutil
import subprocess
import sys

import pytest


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory, pytestconfig):
    """The wheel, built from the source distribution as `python -m build` does."""
    folder = tmp_path_factory.mktemp("wheel")

    def build(target, source):
        command = [sys.executable, "-m", "hatchling", "build", "--target", target, "--directory", folder]
        subprocess.run(command, cwd=source, check=True)

    build("sdist", pytestconfig.rootpath)
    subprocess.run(["tar", "xf", next(folder.glob("*.tar.gz"))], cwd=folder, check=True)
    build("wheel", next(folder.glob("v41-*/")))
    shutil.unpack_archive(next(folder.glob("*.whl")), folder / "site", "zip")
    return folder / "site"


def files_under(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix() for path in paths}


def test_the_wheel_holds_the_package_the_kernels_and_the_configs(unpacked, pytestconfig):
    root = pytestconfig.rootpath
    resources = {f"{name}/{path}" for name in ("csrc", "configs") for path in files_under(root / name)}
    assert {path.name for path in unpacked.iterdir() if path.suffix != ".dist-info"} == {"v41"}
    assert not any(unpacked.parent.glob("v41-*/tests")), "the source distribution holds the tests' data"
    assert files_under(unpacked / "v41") == files_under(root / "recipe/v41") | resources


def test_the_wheel_finds_its_own_copies(unpacked):
    program = "from v41.settings.paths import resource_dir as find; print(find('csrc'), find('configs'), sep='\\n')"
    environment = os.environ | {"PYTHONPATH": str(unpacked)}
    found = subprocess.check_output([sys.executable, "-c", program], cwd=unpacked.parent, env=environment, text=True)
    assert found.splitlines() == [str(unpacked / "v41/csrc"), str(unpacked / "v41/configs")]


def test_the_wheel_declares_the_command_and_the_plugins_but_not_vllm(unpacked):
    (distribution,) = importlib.metadata.distributions(path=[str(unpacked)])
    assert {(point.group, point.name, point.value) for point in distribution.entry_points} == {
        ("console_scripts", "v41", "v41.cli.main:main"),
        ("vllm.platform_plugins", "v41", "v41.plugin.hooks:register_platform"),
        ("vllm.general_plugins", "v41", "v41.plugin.hooks:register_model"),
        ("vllm.endpoint_plugins", "v41", "v41.plugin.api.routes:Routes"),
    }
    assert "torch==2.10.0" in distribution.requires
    assert not any(requirement.startswith("vllm") for requirement in distribution.requires)
