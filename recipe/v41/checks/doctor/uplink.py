"""Starts CUDA on each card, locks host memory, and times copies from it: each card alone, all at once, by kernels."""

import platform
import resource
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

import psutil

from v41.checks.doctor import host_copies
from v41.checks.doctor.cards import Card, Link, read_link
from v41.checks.doctor.findings import GIGABYTE, Finding, failed, guarded, ok, warning
from v41.checks.doctor.health import check_links
from v41.checks.doctor.host_copies import LARGE_BYTES, LOCKED_BYTES, HostCopies
from v41.checks.doctor.peers import cuda_ipc
from v41.comm.probe import Probe
from v41.comm.sharing import Sharing
from v41.errors import FaultError
from v41.settings.machine import GIB, MIB, find_host_bytes

START_SECONDS = 60.0
COPY_SECONDS = 0.7
_SAMPLE_SECONDS = 0.05
_LEAST_GB_PER_S = 10.0  # together: Gen3 x16 gives about 12
_LEAST_GB_PER_S_A_CARD = 5.0  # Gen3 x8 gives about 6
_LEAST_KERNEL_SHARE = 0.6  # of the copy engines' speed
_READ_KERNEL_LOG = "Look for Xid lines in `sudo dmesg`"


def check_uplink(
    cards: Sequence[Card],
    copies: Callable[[Card], HostCopies] = lambda card: HostCopies(),
    kernels: Callable[[Card], Sharing] = cuda_ipc,
) -> Generator[Finding, None, bool]:
    """Yields the uplink's findings, and returns whether CUDA starts on every card."""
    with ExitStack() as stack:
        probes = {card: stack.enter_context(closing(Probe())) for card in cards}
        for card, probe in probes.items():
            probe.start([card.uuid])
            probe.tell(host_copies.start_cuda, copies(card))
        if errors := _errors(probes):
            remedy = f"{_READ_KERNEL_LOG}; load the module nvidia_uvm; reboot if the driver was updated"
            yield from (failed("CUDA", f"does not start on {card}: {error}", remedy) for card, error in errors.items())
            return False
        yield ok("CUDA", "starts on every card")

        for probe in probes.values():
            probe.tell(host_copies.lock_memory)
        errors = _errors(probes)
        yield _locked_memory(errors)
        if not errors:
            try:
                gb_per_s = yield from _timed_copies(probes)
            except FaultError as error:
                yield failed("uplink", f"a copy from the host failed: {error}", _READ_KERNEL_LOG)
            else:
                yield from _large_block(probes[cards[0]])
                yield from guarded("mapped memory", lambda: [_mapped_memory(probes, kernels, gb_per_s)])
        return True


def _errors(probes: dict[Card, Probe]) -> dict[Card, str]:
    errors = {}
    began = time.monotonic()
    for card, probe in probes.items():
        try:
            probe.answer(START_SECONDS, began)
        except FaultError as error:
            errors[card] = str(error)
    return errors


def _locked_memory(errors: dict[Card, str]) -> Finding:
    """Judges a trial of locking memory, since NVIDIA's driver does not usually count against `ulimit -l`."""
    soft_limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    limit = "unlimited" if soft_limit == resource.RLIM_INFINITY else f"{soft_limit / MIB:.3g} MiB"
    remedy = "Lift it: `ulimit -l unlimited`, systemd's LimitMEMLOCK=infinity, or Docker's --ulimit memlock=-1"
    for card, error in errors.items():
        return failed("locked memory", f"{card} cannot use locked host memory: {error}; `ulimit -l` is {limit}", remedy)
    unbound = ", which does not bind the driver" if 0 <= soft_limit < LOCKED_BYTES else ""
    return ok("locked memory", f"each card locked {LOCKED_BYTES // MIB} MiB; `ulimit -l` is {limit}{unbound}")


def _large_block(probe: Probe) -> Iterator[Finding]:
    """Tries to lock one large block, unless that could exhaust the RAM, which the plan's own checks report."""
    if min(psutil.virtual_memory().available, find_host_bytes()) < 2 * LARGE_BYTES:
        return
    probe.tell(host_copies.try_large_block)
    try:
        probe.answer(START_SECONDS)
    except FaultError as error:
        yield failed(
            "locked memory",
            f"{LARGE_BYTES / GIB:.1f} GiB cannot be locked in one piece on Linux {platform.release()}: {error}",
            "Linux 6.11 has such a limit, so boot another kernel. On any other, lift `ulimit -l`",
        )


def _timed_copies(probes: dict[Card, Probe]) -> Generator[Finding, None, float]:
    """Times copies from the host, and returns the GB/s of all cards together."""
    links, alone = {}, []
    for card, probe in probes.items():
        probe.tell(host_copies.copy_for, COPY_SECONDS)
        links[card] = _link_while_busy(card, probe)
        alone.append(_gb_per_s([probe]))
    yield from check_links(links, loaded=True)

    together = _gb_per_s_together(probes)
    detail = f"{together:.1f} GB/s from the host"
    if len(probes) > 1:
        detail += f" to all cards at once; alone: {', '.join(f'{speed:.1f}' for speed in alone)}"
    if together < min(_LEAST_GB_PER_S, _LEAST_GB_PER_S_A_CARD * len(probes)) or min(alone) < _LEAST_GB_PER_S_A_CARD:
        yield warning(
            "uplink",
            f"{detail}. Gen3 gives about 12 at x16 and 6 at x8, and each missing expert waits for it",
            "Check LnkSta of the cards and of the switch above them in `sudo lspci -vv`, and use a x16 slot of the CPU",
        )
    else:
        yield ok("uplink", detail)
    return together


def _mapped_memory(probes: dict[Card, Probe], kernels: Callable[[Card], Sharing], by_copies: float) -> Finding:
    for card, probe in probes.items():
        probe.tell(host_copies.use_kernel, kernels(replace(card, number=0)))  # a probe sees only its own card
    for card, error in _errors(probes).items():
        remedy = f"{_READ_KERNEL_LOG}. Run v41 on Linux itself, not under WSL, and boot with iommu=pt"
        return failed("mapped memory", f"a kernel on {card} cannot use locked host memory: {error}", remedy)
    together = _gb_per_s_together(probes)
    detail = f"kernels read {together:.1f} GB/s from the host"
    if together < _LEAST_KERNEL_SHARE * by_copies:
        detail += f", where copies reach {by_copies:.1f}. A round fetches its missing experts in this way"
        return warning("mapped memory", detail, "Boot with iommu=pt, and turn ACS off in the BIOS")
    return ok("mapped memory", detail)


def _link_while_busy(card: Card, probe: Probe) -> Link:
    """The best state of the card's link during a copy. A link takes a moment to wake."""
    seen = [read_link(card)]
    deadline = time.monotonic() + COPY_SECONDS
    while time.monotonic() < deadline and not probe.has_answered(_SAMPLE_SECONDS):
        seen.append(read_link(card))
    return max(seen, key=lambda link: (link.width or 0, link.generation or 0))


def _gb_per_s_together(probes: dict[Card, Probe]) -> float:
    for probe in probes.values():
        probe.tell(host_copies.copy_for, COPY_SECONDS)
    return _gb_per_s(list(probes.values()))


def _gb_per_s(probes: Sequence[Probe]) -> float:
    copied, starts, ends = zip(*(probe.answer(START_SECONDS) for probe in probes), strict=True)
    return float(sum(copied) / (max(ends) - min(starts)) / GIGABYTE)
