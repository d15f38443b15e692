"""The limits on memory and CPU time that a container or a systemd unit puts on this process."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# Above memory.high the kernel stalls the group until it shrinks, and pinned memory never does.
_LIMIT_FILES = {"cgroup2": ("memory.max", "memory.high"), "cgroup": ("memory.limit_in_bytes",)}
_QUOTA_FILES = {"cgroup2": ("cpu.max",), "cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}
_INHERITED_LIMIT = re.compile(r"^hierarchical_memory_limit (\d+)$", re.MULTILINE)
_OCTAL_ESCAPE = re.compile(r"\\([0-7]{3})")


def memory_limit(process: Path = Path("/proc/self")) -> int | None:
    """The least limit of the process's cgroup and of those above it, under cgroup v1 or v2."""
    limits: list[str] = []
    for filesystem, folder in _groups(process, "memory"):
        limits += [_text(folder / name).strip() for name in _LIMIT_FILES[filesystem]]
        limits += _INHERITED_LIMIT.findall(_text(folder / "memory.stat"))  # v1 tells of groups that are out of sight
    return min((int(limit) for limit in limits if limit.isdecimal()), default=None)


def cpu_quota(process: Path = Path("/proc/self")) -> float | None:
    """The least quota, in CPUs, of the process's cgroup and of those above it, under cgroup v1 or v2."""
    quotas = []
    for filesystem, folder in _groups(process, "cpu"):
        words = [word for name in _QUOTA_FILES[filesystem] for word in _text(folder / name).split()]
        if len(words) == 2 and words[0].isdecimal():  # no quota reads "max" in v2, and -1 in v1
            quota_microseconds, period_microseconds = map(int, words)
            quotas.append(quota_microseconds / period_microseconds)
    return min(quotas, default=None)


def _groups(process: Path, controller: str) -> Iterator[tuple[str, Path]]:
    """The kind of filesystem and the folder of our group, and of each ancestor that is mounted."""
    own_groups = _own_groups(process, controller)
    for line in _text(process / "mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        filesystem, *_, options = source.split(" ")
        if filesystem not in own_groups or (filesystem == "cgroup" and controller not in options.split(",")):
            continue
        _, _, _, root, mount_point, *_ = map(_unescaped, mount.split(" "))
        group = own_groups[filesystem]
        inner = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
        for level in (inner, *inner.parents):
            yield filesystem, Path(mount_point, level)


def _own_groups(process: Path, controller: str) -> dict[str, PurePosixPath]:
    groups = {}
    for line in _text(process / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            groups["cgroup"] = PurePosixPath(path)
    return groups


def _unescaped(field: str) -> str:
    return _OCTAL_ESCAPE.sub(lambda match: chr(int(match[1], base=8)), field)


def _text(path: Path) -> str:
    """A file's text, or "" if it is absent or unreadable: which exist depends on the kernel and the controllers."""
    try:
        return path.read_text(errors="surrogateescape")
    except (FileNotFoundError, PermissionError):
        return ""
