"""The server's needs against this machine: the memory plan, its RAM and cgroup, and its CPUs."""

from collections.abc import Iterator

import psutil

from v41.checks.doctor.findings import Finding, failed, ok, skipped, warning
from v41.engine.plan.planner import Plan
from v41.settings.cgroup import memory_limit
from v41.settings.choices import Choices
from v41.settings.cpus import cpus_to_spin, find_cpus, quota_to_spin
from v41.settings.fit import spin_waits_is_unset
from v41.settings.machine import GIB


def check_plan(plan: Plan, subject: str) -> Finding:
    if plan.fits:
        return ok("plan", f"{subject}: {plan.summary()}")
    return failed(
        "plan", f"{subject} does not fit. {plan.problem}", "`v41 plan` shows each item, and tries other settings"
    )


def check_ram(plan: Plan) -> Iterator[Finding]:
    needed, ram, limit = sum(plan.host_bytes.values()), psutil.virtual_memory(), memory_limit()
    detail = f"{_gib(ram.total)} installed, {_gib(ram.available)} available; the plan needs {_gib(needed)}"
    if ram.total < needed:
        yield failed("RAM", detail, f"Add {_gib(needed - ram.total)} of RAM, or lower --max-model-len or --chunk")
    elif ram.available < needed:
        remedy = "Stop what holds the rest, or the kernel will kill the server as it loads; on ZFS, lower zfs_arc_max"
        yield warning("RAM", detail, remedy)
    else:
        yield ok("RAM", detail)

    if limit is None or limit >= ram.total:
        yield ok("cgroup", "no memory limit below the RAM")
    elif limit < needed:
        enough = -(-needed // GIB)
        remedy = f"Raise it: Docker's --memory {enough}g, or MemoryMax={enough}G and no lower MemoryHigh in systemd"
        yield failed("cgroup", f"its limit of {_gib(limit)} is below the plan's {_gib(needed)}", remedy)
    else:
        yield ok("cgroup", f"a limit of {_gib(limit)}; the plan needs {_gib(needed)}")


def _gib(nbytes: int) -> str:
    return f"{nbytes / GIB:.1f} GiB"


def check_cpus(fitted: Choices) -> Finding:
    if fitted["device"].value == "cpu":
        return skipped("CPUs", "waits do not spin with --device cpu")
    cpus, ranks, spin = find_cpus(), fitted["tp"].value, fitted["spin_waits"]
    if (shortage := cpus.shortage(ranks)) is None:
        return ok("CPUs", f"{cpus}, enough for spinning waits at TP {ranks}")
    remedy = f"Give the server {cpus_to_spin(ranks)} CPUs or more: Docker's --cpuset-cpus, or AllowedCPUs in systemd"
    if cpus.quota is not None:
        remedy += f"; lift the quota, or raise it to {quota_to_spin(ranks)}: Docker's --cpus, or CPUQuota in systemd"
    if spin.value and not spin_waits_is_unset(fitted):
        return warning("CPUs", f"{shortage}; {spin.detail} makes them spin, which stalls the GPUs", "Unset it")
    return warning("CPUs", f"{shortage}; they will yield the CPU instead, so decoding is somewhat slower", remedy)
