"""The CPUs and a cgroup's quota, against the threads that spin while they wait."""

from v41.checks.doctor.findings import Finding, ok, skipped, warning
from v41.settings.choices import Choices
from v41.settings.cpus import cpus_to_spin, find_cpus, quota_to_spin
from v41.settings.fit import waits_are_open


def check_cpus(fitted: Choices) -> Finding:
    if fitted["device"].value == "cpu":
        return skipped("CPUs", "waits do not spin with --device cpu")
    cpus, ranks, spin = find_cpus(), fitted["tp"].value, fitted["spin_waits"]
    if (shortage := cpus.shortage(ranks)) is None:
        return ok("CPUs", f"{cpus}, enough for spinning waits at TP {ranks}")
    remedy = f"Give the server {cpus_to_spin(ranks)} CPUs or more: Docker's --cpuset-cpus, or AllowedCPUs in systemd"
    if cpus.quota is not None:
        remedy += f"; lift the quota, or raise it to {quota_to_spin(ranks)}: Docker's --cpus, or CPUQuota in systemd"
    if spin.value and not waits_are_open(fitted):
        return warning("CPUs", f"{shortage}; {spin.detail} makes them spin, which stalls the GPUs", "Unset it")
    return warning("CPUs", f"{shortage}; they will yield the CPU instead, so decoding is somewhat slower", remedy)
