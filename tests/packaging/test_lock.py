import importlib.metadata
import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from v41.plugin.launcher.install import LOCK_FILE, pinned_version

ROOT = Path(__file__).parents[2]
REQUIREMENTS = ROOT / "requirements.lock"
ENTRY = re.compile(r"(?P<name>[a-z0-9-]+)==(?P<version>[\w.]+)( +--hash=sha256:[0-9a-f]{64})+")


def entries(path):
    return [line for line in path.read_text().replace("\\\n", "").splitlines() if not line.startswith("#")]


def locked_versions():
    return {match["name"]: match["version"] for match in map(ENTRY.fullmatch, entries(REQUIREMENTS))}


@pytest.mark.parametrize("path", [REQUIREMENTS, LOCK_FILE], ids=lambda path: path.name)
def test_a_lock_has_only_names_versions_and_hashes(path):
    assert [line for line in entries(path) if not ENTRY.fullmatch(line)] == []
    assert "://" not in path.read_text()


def test_the_lock_is_exactly_what_pyproject_needs():
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    locked = locked_versions()
    pending = [
        Requirement(text) for text in pyproject["project"]["dependencies"] + pyproject["dependency-groups"]["dev"]
    ]
    visited = set()
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        assert name in locked and locked[name] in requirement.specifier, (
            f"{requirement} is not locked: run scripts/lock"
        )
        for extra in {"", *requirement.extras}:
            if (name, extra) not in visited:
                visited.add((name, extra))
                needs = map(Requirement, importlib.metadata.requires(name) or [])
                # The lock is made for the oldest Python, which needs the most.
                markers = {"extra": extra, "python_version": "3.11", "python_full_version": "3.11.0"}
                pending += [need for need in needs if not need.marker or need.marker.evaluate(markers)]
    assert {name for name, _ in visited} == set(locked)


def test_the_tests_run_on_what_is_locked():
    locked = locked_versions() | {"vllm": pinned_version()}
    assert {name: importlib.metadata.version(name) for name in locked} == locked
