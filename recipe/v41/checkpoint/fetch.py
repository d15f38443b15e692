"""Brings a folder in line with a published build: keeps the sound files that are there, and downloads the others."""

import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout
from rich.filesize import decimal

from v41.checkpoint.discovery import shard_names
from v41.checkpoint.drafter.discovery import drafter_in
from v41.checkpoint.drafter.shard_header import read_shard_header
from v41.checkpoint.hashes import digest_of, hash_files, remember_damage, remember_hash
from v41.checkpoint.header import TruncatedError, read_header
from v41.checkpoint.hub import RemoteFile
from v41.checkpoint.metadata import Layout
from v41.checkpoint.progress import loading_bar
from v41.checkpoint.projector import find_projector
from v41.checkpoint.published import (
    BIAS_FILE,
    DEFAULT_BUILD,
    DEFAULT_LAYOUT,
    RELEASES,
    UNSLOTH_PROJECTOR,
    PublishedFile,
    Release,
    mixed_builds,
)
from v41.errors import FaultError, InputError

logger = logging.getLogger(__name__)

_LOCK_NAME = ".v41-fetch.lock"
_GO_ON = "Run the same command again to go on from there"
_LARGEST_ERROR_PAGE_BYTES = 1 << 20  # the smallest published GGUF has 5.8 MB


@dataclass(frozen=True)
class Item:
    file: PublishedFile
    path: Path  # where it is if it is sound, or else where it will be
    sound: bool = False
    beginning: Path | None = None  # an unfinished download to go on from
    in_the_way: tuple[Path, ...] = ()  # other files that a server would mistake for this one
    conflict: Path | None = None  # a complete file in the way, which the user has not let us replace

    @property
    def needs_download(self) -> bool:
        return not self.sound and self.conflict is None

    @property
    def missing_bytes(self) -> int:
        if not self.needs_download:
            return 0
        return self.file.nbytes - (self.beginning.stat().st_size if self.beginning else 0)


def check_folder(folder: Path) -> None:
    """Refuses a path that cannot be used as the model's folder. The folder need not exist yet."""
    try:
        os.scandir(folder).close()
    except FileNotFoundError:
        pass
    except OSError as error:
        raise InputError(f"cannot use {folder} as the model's folder: {error.strerror}") from None


def choose_release(folder: Path, build: str | None, layout: Layout | None) -> Release:
    """The release that `build` and `layout` name. What they leave open follows the files already in `folder`."""
    builds = dict.fromkeys(release.build for release in RELEASES)
    if build is not None and build.upper() not in builds:
        raise InputError(f"--build is {build!r}; it must be one of {', '.join(builds)}")

    def preference(release: Release) -> tuple[int, bool, bool]:
        paths = [path for shard in release.shards for path in (folder / shard.name, _partial(folder / shard.name))]
        held = sum(path.stat().st_size for path in paths if os.path.isfile(path))
        return held, release.build == DEFAULT_BUILD, release.layout == DEFAULT_LAYOUT

    fitting = [
        each for each in RELEASES if (build or each.build).upper() == each.build and layout in (None, each.layout)
    ]
    return max(fitting, key=preference)


def survey(folder: Path, release: Release, drafter: bool, replace: bool, projector: bool = False) -> list[Item]:
    """Finds the state of each of the release's files. It hashes those of the right size, and changes nothing."""
    places = {shard: [folder / shard.name] for shard in release.shards}
    # In the order in which a checkpoint's reader looks: the last shard's name, beside the shards, one folder up.
    split_names = shard_names(folder / release.shards[0].name)[len(release.shards) :]
    places[release.engram] = [*split_names, folder / release.engram.name, folder.parent / release.engram.name]
    homes = dict.fromkeys(places, folder)
    if drafter:
        home, files = _drafter_in(folder, release)
        places |= {file: [home / file.name] for file in files}
        homes |= dict.fromkeys(files, home)
    for file in _vision_files(folder, release) if projector else ():
        places[file], homes[file] = (
            [folder / file.name, *([folder.parent / file.name] * (file is release.projector))],
            folder,
        )
    found = {file: [path for path in paths if os.path.lexists(path)] for file, paths in places.items()}
    whole = {file: paths[0] for file, paths in found.items() if paths and _has_size_of(file, paths[0])}
    by_path = hash_files(whole.values())
    hashes = {file: by_path[path] for file, path in whole.items()}
    items = [_item(file, homes[file], paths, hashes.get(file), replace) for file, paths in found.items()]
    downloads = {item.file: next(iter(item.file.versions)) for item in items if item.needs_download}
    if mixture := mixed_builds(hashes | downloads):
        logger.warning("once this folder is complete, %s", mixture)
    return items


def describe_conflicts(items: Sequence[Item]) -> str | None:
    if not (paths := [str(item.conflict) for item in items if item.conflict]):
        return None
    return "\n  ".join(
        [
            "fetch leaves alone a complete file that is not the published one. It may be damaged, or another build:",
            *paths,
            "With --replace, it downloads the published file, and keeps yours as NAME.replaced-1. "
            "`v41 serve --skip-checks` serves yours",
        ]
    )


def check_space(folder: Path, items: Sequence[Item]) -> None:
    needed = sum(item.missing_bytes for item in items)
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if os.path.exists(path))).free
    if needed > free:
        raise FaultError(
            f"{folder} has {decimal(free)} free, and the missing files need {decimal(needed)}. "
            f"Free {decimal(needed - free)}, or name a folder on a larger NVMe disk"
        )


@contextmanager
def sole_writer(folder: Path) -> Iterator[InputError | None]:
    """Makes the folder, and keeps a second fetch out of it.

    If the folder is read-only, this yields the error instead of raising it, since a complete folder needs no writing.
    """
    with ExitStack() as held:
        refusal = None
        try:
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(folder / _LOCK_NAME).acquire(blocking=False))
        except Timeout:
            raise InputError(f"another `v41 fetch` is writing to {folder}; wait for it, or stop it") from None
        except OSError as error:
            refusal = InputError(f"cannot write to the folder {folder}: {error.strerror}")
            if not os.path.isdir(folder):
                raise refusal from None
        yield refusal


def download(items: Sequence[Item]) -> None:
    """Downloads the missing files. It asks the hub about all of them first, so a wrong mirror shows in seconds."""
    remotes = [(item, RemoteFile(item.file)) for item in items if item.needs_download]
    for number, (item, remote) in enumerate(remotes, start=1):
        try:
            _download(item, remote, f"{item.file.name} ({number} of {len(remotes)})")
        except OSError as error:
            raise FaultError(f"cannot write {item.path}: {error.strerror}. {_GO_ON}") from None


def _drafter_in(folder: Path, release: Release) -> tuple[Path, tuple[PublishedFile, ...]]:
    """The folder and the files of the drafter that a server would find, or else of the one to fetch."""
    found = drafter_in(folder)
    if found is None or found.is_dir():
        return found or folder, release.official_drafter
    if found.name == release.converted_drafter.name:
        return found.parent, (release.converted_drafter,)
    logger.info("keeping the drafter %s, which has no published hash", found)
    return folder, ()


def _vision_files(folder: Path, release: Release) -> list[PublishedFile]:
    files = [file for file in (release.projector, release.image_bias) if file is not None]
    found = find_projector(folder / release.shards[0].name)
    if found is not None and found.is_file() and hash_files([found])[found].startswith(UNSLOTH_PROJECTOR):
        logger.info("keeping the projector %s, which is Unsloth's", found)
        return [file for file in files if file is not release.projector]
    return files


def _has_size_of(file: PublishedFile, path: Path) -> bool:
    return os.path.isfile(path) and file.has_size(path.stat().st_size)


def _item(file: PublishedFile, home: Path, found: list[Path], sha256: str | None, replace: bool) -> Item:
    """Decides what to do about one file. `sha256` is of the first of `found`, which a server would read."""
    if file.is_uncensored(sha256):
        logger.warning("%s is AtomicChat's Uncensored shard, not ISTA's; keeping it", found[0])
        return Item(file, found[0], sound=True)
    if sha256 and file.has_hash(sha256):
        return Item(file, found[0], sound=True)
    if sha256:
        remember_damage(found[0], sha256)
    path = home / file.name
    in_the_way = tuple(other for other in found if other.parent == home)  # a file in `home` hides any found elsewhere
    if not replace and (complete := [other for other in in_the_way if _may_be_complete(other, file)]):
        return Item(file, path, conflict=complete[0])
    if os.path.isfile(_partial(path)):
        return Item(file, path, beginning=_partial(path), in_the_way=in_the_way)
    # A link's target is not ours to append to.
    if in_the_way and not in_the_way[0].is_symlink() and _is_cut_short(in_the_way[0], file):
        return Item(file, path, beginning=in_the_way[0], in_the_way=in_the_way[1:])
    return Item(file, path, in_the_way=in_the_way)


def _may_be_complete(path: Path, file: PublishedFile) -> bool:
    """False only for the remains of a failed download. A header that we refuse may be an unknown build's."""
    if not os.path.exists(path) or _is_cut_short(path, file):  # a broken link, or an unfinished download
        return False
    is_small = path.is_file() and path.stat().st_size <= _LARGEST_ERROR_PAGE_BYTES and not _has_size_of(file, path)
    return not (is_small and (path.name == BIAS_FILE or _structure_error(path)))


def _is_cut_short(path: Path, file: PublishedFile) -> bool:
    """Whether this is another tool's unfinished download."""
    if not path.is_file() or _has_size_of(file, path) or path.stat().st_size >= file.nbytes:
        return False
    return isinstance(_structure_error(path), TruncatedError)


def _structure_error(path: Path) -> InputError | None:
    try:
        if path.suffix == ".safetensors":
            read_shard_header(path)
        else:
            read_header(path).check_extents()
    except InputError as error:
        return error
    return None


def _download(item: Item, remote: RemoteFile, description: str) -> None:
    partial = _partial(item.path)
    if item.beginning is not None:
        item.beginning.rename(partial)
    sha256 = _complete(partial, remote, description)
    if not item.file.has_hash(sha256):
        logger.warning("%s arrived damaged; downloading it once more", item.file.name)
        partial.unlink()
        sha256 = _complete(partial, remote, description)
    if not item.file.has_hash(sha256):
        partial.unlink()
        raise FaultError(
            f"{item.file.name} arrived damaged twice: its SHA-256 is {sha256}, not {' or '.join(item.file.versions)}. "
            "Try another mirror in HF_ENDPOINT; if that fails too, test this machine's RAM"
        )
    for path in (*item.in_the_way, item.path):
        if os.path.lexists(path):
            _set_aside(path)
    partial.rename(item.path)
    remember_hash(item.path, sha256, item.path.stat())


def _complete(partial: Path, remote: RemoteFile, description: str) -> str:
    """Appends what `partial` lacks, and returns the hash of the whole."""
    with partial.open("ab") as file:
        start = file.truncate(min(file.tell(), remote.nbytes))
        with loading_bar(start, f"Reading what there is of {description}", enabled=start > 0) as advance:
            digest = digest_of(partial, advance)
        with loading_bar(remote.nbytes - start, description) as advance, closing(remote.pieces(start)) as pieces:
            try:
                for piece in pieces:
                    file.write(piece)
                    digest.update(piece)
                    advance(len(piece))
            except FaultError as error:
                raise FaultError(f"{error}. {_GO_ON}") from None
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()


def _set_aside(path: Path) -> None:
    """Renames a file instead of deleting it, since it may be the user's own build."""
    names = (path.with_name(f"{path.name}.replaced-{number}") for number in count(1))
    aside = path.rename(next(name for name in names if not os.path.lexists(name)))
    logger.warning("the old %s is now %s, which you may delete", path.name, aside)


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")
