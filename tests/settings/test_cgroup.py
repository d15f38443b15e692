import pytest

from v41.settings.cgroup import cpu_quota, memory_limit

V1_UNLIMITED = 9223372036854771712
V2_MOUNT = "30 24 0:26 {root} {point} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1_MOUNTS = """\
24 1 8:1 / / rw - ext4 /dev/sda1 rw
31 24 0:27 / {point}/unified rw - cgroup2 cgroup2 rw
32 24 0:28 {root} {point}/cpu rw - cgroup cgroup rw,cpu,cpuacct
33 24 0:29 {root} {point}/memory rw - cgroup cgroup rw,memory"""


@pytest.fixture
def limit(tmp_path):
    """The limit of a process with these groups and mounts, when the mounted folder has these files."""

    def find(groups, mounts, files, root="/", read=memory_limit):
        point = tmp_path / "control groups"
        for name, content in files.items():
            (point / name).parent.mkdir(parents=True, exist_ok=True)
            (point / name).write_text(f"{content}\n")
        (tmp_path / "cgroup").write_text(groups)
        (tmp_path / "mountinfo").write_text(mounts.format(root=root, point=str(point).replace(" ", r"\040")))
        return read(tmp_path)

    return find


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a/b/memory.max": "max", "a/memory.max": "max"}, None),
        ({"a/b/memory.max": 50, "a/memory.max": 60}, 50),
        ({"a/b/memory.max": "max", "a/memory.max": 60, "a/sibling/memory.max": 10}, 60),
        ({"a/b/memory.max": 70, "memory.max": 60}, 60),
        ({"a/b/memory.max": 70, "a/b/memory.high": 65}, 65),
    ],
)
def test_v2_takes_the_least_of_the_ancestors(limit, files, expected):
    assert limit("0::/a/b\n", V2_MOUNT, files) == expected


def test_v2_in_a_container_of_its_own_namespace(limit):
    assert limit("0::/\n", V2_MOUNT, {"memory.max": 54}) == 54


def test_v1_follows_the_memory_controller(limit):
    files = {"memory/a/b/memory.limit_in_bytes": V1_UNLIMITED, "memory/a/memory.limit_in_bytes": 54}
    files |= {"memory/c/memory.limit_in_bytes": 1, "cpu/a/memory.limit_in_bytes": 1}
    assert limit("5:memory:/a/b\n4:cpu,cpuacct:/c\n0::/c\n", V1_MOUNTS, files) == 54


def test_v1_in_a_container_that_mounts_only_its_own_group(limit):
    files = {"memory/memory.limit_in_bytes": 60, "memory/job/memory.limit_in_bytes": 54}
    assert limit("5:memory:/docker/1f/job\n", V1_MOUNTS, files, root="/docker/1f") == 54


def test_v1_knows_the_limit_of_a_group_that_is_out_of_sight(limit):
    files = {"memory/memory.limit_in_bytes": V1_UNLIMITED, "memory/memory.stat": "rss 1\nhierarchical_memory_limit 54"}
    assert limit("5:memory:/pod/1f\n", V1_MOUNTS, files, root="/pod/1f") == 54


def test_a_kernel_without_cgroups_has_no_limit(tmp_path):
    assert memory_limit(tmp_path) is None and cpu_quota(tmp_path) is None


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a/b/cpu.max": "max 100000"}, None),
        ({"a/b/cpu.max": "250000 100000", "a/cpu.max": "max 100000"}, 2.5),
        ({"a/b/cpu.max": "250000 100000", "a/cpu.max": "300000 200000", "a/sibling/cpu.max": "1000 100000"}, 1.5),
    ],
)
def test_v2_has_the_least_cpu_quota_of_the_ancestors(limit, files, expected):
    assert limit("0::/a/b\n", V2_MOUNT, files, read=cpu_quota) == expected


@pytest.mark.parametrize(("above", "expected"), [(-1, None), (200_000, 4)])
def test_v1_has_the_quota_of_the_cpu_controller(limit, above, expected):
    quotas = {"cpu/c/d": -1, "cpu/c": above, "cpu/a": 1000, "memory/c": 1000}
    files = {f"{group}/cpu.cfs_quota_us": quota for group, quota in quotas.items()}
    files |= {f"{group}/cpu.cfs_period_us": 50_000 for group in quotas}
    assert limit("5:memory:/a\n4:cpu,cpuacct:/c/d\n3:cpuset:/a\n0::/a\n", V1_MOUNTS, files, read=cpu_quota) == expected
