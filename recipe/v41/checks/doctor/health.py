"""Judges what the cards say of themselves."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations

from v41.checks.doctor.cards import Card, Driver, Link
from v41.checks.doctor.findings import Finding, Status, failed, ok, skipped, unknown, warning
from v41.ops.toolchain.targets import VOLTA
from v41.settings.environment import variable
from v41.settings.machine import GIB

_MOST_IDLE_BYTES = 1 * GIB  # a driver keeps some hundreds of MiB for itself
_WORN_OUT_PAGES = 60  # NVIDIA's own mark; a card can retire only 64
_LEAST_WIDTH = 8  # common four-card boards give each card x8
_LEAST_GENERATION = 3
_WIDEN_LINK = (
    "Power off and reseat the card, its riser and its cables, and check the slot's bifurcation and speed in the BIOS"
)


def check_cards(driver: Driver, cards: Sequence[Card]) -> Iterator[Finding]:
    kinds = Counter(map(_kind, cards))
    detail = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    if old := [card for card in cards if card.capability and card.capability < VOLTA]:
        yield failed(
            "cards",
            f"{detail}: {_listed(old)} older than Volta",
            "List only the other cards in CUDA_VISIBLE_DEVICES, by their UUIDs from `nvidia-smi -L`",
        )
    elif len(kinds) > 1:
        commonest = max(kinds, key=kinds.__getitem__)
        yield warning(
            "cards",
            f"{detail}: the ranks take the cards in turn, and each is planned for the smallest",
            "To leave out a display card, set CUDA_VISIBLE_DEVICES="
            + ",".join(card.uuid for card in cards if _kind(card) == commonest),
        )
    elif len(set(driver.card_names)) > 1 and not _has_fixed_order():
        yield warning(
            "cards",
            f"{detail}: the machine has cards of several kinds, which CUDA may number otherwise than nvidia-smi",
            "Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or give UUIDs in CUDA_VISIBLE_DEVICES",
        )
    else:
        yield ok("cards", detail)
    for card in cards:
        if card.shareable is False:
            yield warning(
                "cards",
                f"{card} is not in the default compute mode, and the proof of peer access needs a second process on it",
                f"Run `sudo nvidia-smi {card.smi_option} -c DEFAULT`",
            )


def check_free_memory(cards: Sequence[Card]) -> Iterator[Finding]:
    return _each_card(cards, _free_memory)


def check_ecc(cards: Sequence[Card]) -> Iterator[Finding]:
    return _each_card(cards, _ecc)


def check_power(cards: Sequence[Card]) -> Iterator[Finding]:
    return _each_card(cards, _power)


def check_links(links: dict[Card, Link], loaded: bool) -> Iterator[Finding]:
    return _each_card(list(links), lambda card: _link(card, links[card], loaded))


def check_nvlink(driver: Driver, cards: Sequence[Card]) -> Finding:
    if len(cards) == 1:
        return skipped("NVLink", "one card")
    ends = {card: card.nvlink_ends for card in cards if card.nvlink_ends is not None}
    if not ends:
        return unknown("NVLink", "NVML shows no links, as on PCIe cards and in some containers")
    counts = [len(ends.get(card, ())) for card in cards]
    detail = f"active links by card: {', '.join(map(str, counts))}"
    mend = "Compare `nvidia-smi nvlink -s` between the cards; power off and reseat a module whose links are down"
    if not any(counts):
        return warning("NVLink", "no link is active, so the cards talk over PCIe", mend)
    # Behind a switch no link ends at a card, and then every pair is joined.
    direct = all(driver.bus_ids) and any(end in driver.bus_ids for each in ends.values() for end in each)
    apart = [f"{a.number}-{b.number}" for a, b in combinations(cards, 2) if b.bus_id not in ends.get(a, ())]
    if direct and apart:
        return warning("NVLink", f"{detail}; no link joins the GPUs {', '.join(apart)}", mend)
    if min(counts) < max(counts):
        return warning("NVLink", f"{detail}; some are down", mend)
    return ok("NVLink", detail)


def _each_card(cards: Sequence[Card], judge: Callable[[Card], Finding]) -> Iterator[Finding]:
    """Judges each card, and merges the cards that have the same finding into one."""
    alike: dict[Finding, list[Card]] = {}
    for card in cards:
        alike.setdefault(judge(card), []).append(card)
    for finding, sharers in alike.items():
        if finding.status in (Status.OK, Status.UNKNOWN):
            numbers = ", ".join(str(card.number) for card in sharers)
            finding = Finding(finding.check, finding.status, f"{finding.detail} (GPU {numbers})")
        yield finding


def _free_memory(card: Card) -> Finding:
    if card.free_bytes is None or card.total_bytes is None:
        return unknown("free VRAM", "NVML does not give it")
    detail = f"{card.free_bytes / GIB:.1f} of {card.total_bytes / GIB:.1f} GiB"
    if card.total_bytes - card.free_bytes <= _MOST_IDLE_BYTES:
        return ok("free VRAM", detail)
    holders = f"process {', '.join(map(str, card.process_ids))}" if card.process_ids else "what `nvidia-smi` lists"
    return warning("free VRAM", f"{card} has only {detail} free, so fewer experts fit on it", f"Stop {holders}")


def _ecc(card: Card) -> Finding:
    # Before Ampere, cards that share NVLinks can only be reset together.
    reset = "Stop all that uses the cards and run `sudo nvidia-smi -r`, or reboot"
    if card.recent_ecc_errors:
        detail = f"{card} has had {card.recent_ecc_errors} uncorrected memory error(s) since the driver was loaded"
        return failed("ECC", detail, f"{reset}. If they come back, replace the card")
    if card.retirement_pending:
        return warning("ECC", f"{card} still uses a bad page of memory that it means to retire", reset)
    if (card.retired_pages or 0) >= _WORN_OUT_PAGES:
        detail = f"{card} has retired {card.retired_pages} bad pages of memory, nearly all that it can"
        return warning("ECC", detail, "Replace the card")
    if card.lifetime_ecc_errors:
        detail = f"{card} has had {card.lifetime_ecc_errors} uncorrected memory error(s) in its life"
        return warning("ECC", detail, f"Watch that `nvidia-smi {card.smi_option} -q -d ECC` does not count more")
    if card.ecc_enabled is False:
        remedy = f"Run `sudo nvidia-smi {card.smi_option} -e 1` and reboot; it costs a V100 no memory"
        return warning("ECC", f"{card} has ECC off, so a flipped bit in a weight goes unnoticed", remedy)
    if card.recent_ecc_errors is None:
        return unknown("ECC", "NVML gives no error counts")
    return ok("ECC", "on, with no uncorrected errors")


def _power(card: Card) -> Finding:
    limit, default = card.power_limit_watts, card.default_power_watts
    if card.slowed_by:
        return warning(
            "power", f"{card} is slowed by {' and '.join(card.slowed_by)}", "Check its cooling and its supply"
        )
    if limit is None or default is None:
        return unknown("power", "NVML gives no power limit")
    if limit < default:
        return warning(
            "power",
            f"{card} is capped at {limit:.0f} of {default:.0f} W, which slows long prompts but hardly decoding",
            f"If the supply and the cooling allow it, run `sudo nvidia-smi {card.smi_option} -pl {default:.0f}`. "
            "Keep the cap if the machine resets under load",
        )
    return ok("power", f"a limit of {limit:.0f} W")


def _link(card: Card, link: Link, loaded: bool) -> Finding:
    if link.width is None:
        return unknown("PCIe link", "NVML gives no width")
    if not loaded:
        if link.width < _LEAST_WIDTH:
            remedy = f"`v41 doctor` measures it under load. If it stays so: {_WIDEN_LINK}"
            return warning("PCIe link", f"{card} is linked at x{link.width} while idle", remedy)
        return ok("PCIe link", f"x{link.width} while idle")
    state = f"x{link.width}" + (f" Gen{link.generation}" if link.generation else "") + " under load"
    if link.width < _LEAST_WIDTH:
        return failed("PCIe link", f"{card} is linked at {state}, and every rank waits for its experts", _WIDEN_LINK)
    if (link.generation or _LEAST_GENERATION) < _LEAST_GENERATION:
        return warning("PCIe link", f"{card} is linked at {state}, not Gen{_LEAST_GENERATION}", _WIDEN_LINK)
    return ok("PCIe link", state)


def _has_fixed_order() -> bool:
    selection = variable("CUDA_VISIBLE_DEVICES") or ""
    return variable("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or selection.startswith(("GPU-", "MIG-"))


def _kind(card: Card) -> str:
    size = "" if card.total_bytes is None else f" ({card.total_bytes / GIB:.0f} GiB)"
    return f"{card.name or 'unnamed'}{size}"


def _listed(cards: Sequence[Card]) -> str:
    return f"{' and '.join(map(str, cards))} {'is' if len(cards) == 1 else 'are'}"
