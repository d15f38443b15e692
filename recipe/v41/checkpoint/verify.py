"""Checks each of a checkpoint's files and then the whole, and says what is wrong with which."""

import logging
import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gguf import GGUF_DEFAULT_ALIGNMENT, Keys

from v41.checkpoint.discovery import find_engram_file, find_shards, missing_shard, shard_names
from v41.checkpoint.drafter.discovery import drafter_in
from v41.checkpoint.drafter.files import open_drafter
from v41.checkpoint.drafter.official_tensors import SHARD_NAMES
from v41.checkpoint.drafter.shard_header import read_shard_header
from v41.checkpoint.files import Checkpoint, open_checkpoint
from v41.checkpoint.hashes import has_changed_since_hashed, hash_files, remember_damage, remembered_hash
from v41.checkpoint.header import read_header
from v41.checkpoint.projector import Projector, open_projector
from v41.checkpoint.published import (
    BIAS_FILE,
    EARLIER_DRAFTER_SHARD,
    UNSLOTH_PROJECTOR,
    PublishedFile,
    Release,
    mixed_builds,
    release_of,
)
from v41.checkpoint.tokenizer import build_tokenizer
from v41.errors import InputError

logger = logging.getLogger(__name__)

UNCENSORED = "AtomicChat's Uncensored shard, not ISTA's"

Hashing = Literal["remembered", "new", "all"]
"""Which files are read in full: none, those without a remembered hash, or all."""


@dataclass
class FileReport:
    path: Path
    nbytes: int | None = None
    sha256: str | None = None
    problem: str | None = None
    note: str = ""


@dataclass
class VerifyReport:
    release: Release | None
    files: list[FileReport]
    joint_problems: list[str] = field(default_factory=list)  # between files that are each sound

    @property
    def problems(self) -> list[str]:
        return [file.problem for file in self.files if file.problem] + self.joint_problems


def verify_checkpoint(
    path: Path, drafter: Path | None, hashing: Hashing, projector: Path | None = None
) -> VerifyReport:
    """Checks every file, and reports the problems. It raises InputError only if `path` names no checkpoint at all."""
    shards = find_shards(path)
    release = release_of(shards[0].name)
    joint_problems = []
    checkpoint = None
    try:
        checkpoint = open_checkpoint(path)
        build_tokenizer(checkpoint)
    except InputError as error:
        joint_problems.append(str(error))
    paths = _likely_files(shards, release) if checkpoint is None else list(checkpoint.files)
    if drafter is not None:
        drafter_files = _likely_drafter_files(drafter, release)
        try:
            if checkpoint is not None:
                drafter_files = list(open_drafter(drafter, checkpoint.geometry, checkpoint.vocabulary).files)
        except InputError as error:
            joint_problems.append(str(error))
        paths += drafter_files
    vision_files: Sequence[Path] = ()
    if projector is not None:
        vision_files = [projector] if os.path.isfile(projector) else []
        try:
            if checkpoint is not None:
                vision_files = open_projector(projector, checkpoint).files
        except InputError as error:
            joint_problems.append(str(error))

    published = {} if release is None else _published_files(paths, release) | _published_vision(vision_files, release)
    paths += vision_files
    files = [_check_file(path, published.get(path)) for path in paths]
    faulty = [file.path.name for file in files if file.problem]
    joint_problems = [problem for problem in joint_problems if not any(name in problem for name in faulty)]
    _check_hashes([file for file in files if file.path in published and not file.problem], published, hashing)
    return VerifyReport(release, files, [*joint_problems, *_mixture(files, published)])


def open_with_advice(path: Path, check_hashes: bool, *, rehash: bool = False) -> Checkpoint:
    """Opens a checkpoint to serve it, and adds a remedy to any error.

    `check_hashes` refuses a file that an earlier hash showed to be damaged. It hashes nothing itself, except with
    `rehash` a file that has changed since then, such as one whose change has just stopped a server.
    """
    first_shard = find_shards(path)[0]
    try:
        checkpoint = open_checkpoint(path)
        if check_hashes and (release := release_of(first_shard.name)):
            published = _published_files(checkpoint.files, release)
            files = [FileReport(path) for path in published]
            if rehash and (changed := list(filter(has_changed_since_hashed, published))):
                logger.info("%s has changed since it was verified, so it is hashed again", changed[0].name)
                hash_files(changed)
            _check_hashes(files, published, "remembered")
            if problems := [*(file.problem for file in files if file.problem), *_mixture(files, published)]:
                raise InputError(f"{problems[0]}. --skip-checks serves it regardless")
    except InputError as error:
        if advice := remedy(first_shard):
            raise InputError(f"{error}. {advice}") from None
        raise
    return checkpoint


def check_projector_hashes(projector: Projector, checkpoint: Checkpoint) -> None:
    """Refuses other weights beside a published model. Only a hash tells the first release's tower from this one's."""
    if release := release_of(checkpoint.path.name):
        published = _published_vision(projector.files, release)
        files = [FileReport(path) for path in published]
        _check_hashes(files, published, "new")
        if problem := next((file.problem for file in files if file.problem), None):
            raise InputError(f"{problem}. --skip-checks serves it regardless")


def remedy(first_shard: Path) -> str | None:
    """Advice on how to repair a published build, or None for any other."""
    if (release := release_of(first_shard.name)) is None:
        return None
    folder = shlex.quote(str(first_shard.parent))
    command = f"v41 fetch {folder} --build {release.build} --layout {release.layout.lower()}"
    return (
        f"`{command}` downloads what is missing or cut short, and keeps the rest; "
        "with --replace, it also replaces a complete file that is not the published one"
    )


def warn_of_missing_drafter(first_shard: Path) -> None:
    """Warns that no drafter was found. A download gets it last, so one that was stopped can look complete."""
    advice = remedy(first_shard) or "--draft names one elsewhere"
    logger.warning("there is no drafter beside the model, so decoding is slower. %s", advice)


def _likely_files(shards: list[Path], release: Release | None) -> list[Path]:
    """The files of a checkpoint that does not open. Layout B's last shard is usually absent, as the Engram file."""
    needs_last = len(shards) == 1 or (release is not None and len(release.shards) == len(shards))
    paths = shards[:] if needs_last or os.path.lexists(shards[-1]) else shards[:-1]
    if release is None or len(paths) == len(release.shards):
        with suppress(InputError):  # opening the checkpoint reports this
            return [*paths, find_engram_file(shards[0], None)]
        if release is not None:
            return [*paths, shards[0].with_name(release.engram.name)]
    return paths


def _likely_drafter_files(drafter: Path, release: Release | None) -> list[Path]:
    if os.path.isdir(drafter):
        drafter = drafter_in(drafter) or drafter
    if drafter.suffix == ".gguf":
        return [drafter]
    official = [(drafter if os.path.isdir(drafter) else drafter.parent) / name for name in SHARD_NAMES]
    present = list(filter(os.path.lexists, official))
    return official if present and release else present


def _published_files(paths: Sequence[Path], release: Release) -> dict[Path, PublishedFile]:
    drafters = (*release.official_drafter, release.converted_drafter)
    by_name = {file.name: file for file in (*release.shards, release.engram, *drafters)}
    for split_name in shard_names(paths[0])[len(release.shards) :]:
        by_name[split_name.name] = release.engram
    return {path: by_name[path.name] for path in paths if path.name in by_name}


def _published_vision(paths: Sequence[Path], release: Release) -> dict[Path, PublishedFile]:
    """A projector is held to the published one whatever its name."""
    files = {path: release.image_bias if path.name == BIAS_FILE else release.projector for path in paths}
    return {path: file for path, file in files.items() if file is not None}


def _check_file(path: Path, published: PublishedFile | None) -> FileReport:
    report = FileReport(path)
    try:
        if not os.path.exists(path):
            raise missing_shard(path)
        report.nbytes = path.stat().st_size
        if path.suffix == ".safetensors":
            read_shard_header(path)
        elif path.name != BIAS_FILE:
            _check_gguf(path)
        if published is not None and not _is_projector(published) and not published.has_size(report.nbytes):
            raise InputError(f"{path} has {report.nbytes:,} bytes, and the published file {published.nbytes:,}")
    except InputError as error:
        report.problem = str(error)
    return report


def _is_projector(file: PublishedFile) -> bool:
    """Conversions of it differ in size, so it is judged by its hash alone."""
    return file.name.startswith("mmproj")


def _check_gguf(path: Path) -> None:
    header = read_header(path)
    header.check_extents()
    end = max((tensor.offset + tensor.nbytes for tensor in header.tensors.values()), default=header.file_bytes)
    if header.file_bytes - end >= header.metadata.get(Keys.General.ALIGNMENT, GGUF_DEFAULT_ALIGNMENT):
        raise InputError(
            f"{path} has {header.file_bytes - end:,} bytes after its last tensor, as when a download is resumed at "
            "the wrong place. Download it again"
        )


def _check_hashes(files: list[FileReport], published: Mapping[Path, PublishedFile], hashing: Hashing) -> None:
    paths = [file.path for file in files]
    hashes = {} if hashing == "remembered" else hash_files(paths, again=hashing == "all")
    for file in files:
        file.sha256 = hashes.get(file.path) or remembered_hash(file.path)
        if file.sha256 is None:
            file.note = "not hashed"
        elif published[file.path].is_uncensored(file.sha256):
            file.note = UNCENSORED
        else:
            file.problem = _hash_problem(file.path, file.sha256, published[file.path])
            if file.problem:
                remember_damage(file.path, file.sha256)
            file.note = "" if file.problem else "the published hash"


def _mixture(files: list[FileReport], published: Mapping[Path, PublishedFile]) -> list[str]:
    mixture = mixed_builds({published[file.path]: file.sha256 for file in files if file.path in published})
    return [mixture] if mixture else []


def _hash_problem(path: Path, sha256: str, published: PublishedFile) -> str | None:
    if published.has_hash(sha256):
        return None
    if _is_projector(published):
        if sha256.startswith(UNSLOTH_PROJECTOR):
            return None
        return (
            f"{path} is damaged, or is the tower of another release: its SHA-256 is {sha256}, "
            f"and that of {published.name} is {' or '.join(published.versions)}"
        )
    if sha256.startswith(EARLIER_DRAFTER_SHARD):
        return f"{path} is of the release before 1017, whose drafter has the same names and sizes but other weights"
    return (
        f"{path} is damaged, or is another build under the published name: "
        f"its SHA-256 is {sha256}, and the published one {' or '.join(published.versions)}"
    )
